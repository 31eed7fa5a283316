"""How many objects of each class or phrase a run has found."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from mmground.toolkit.inference.results import Result


@dataclass
class Count:
    boxes: int = 0
    tracks: set[int] = field(default_factory=set)
    best: float = 0  # the score of its best box, whether or not that reached the threshold
    cause: str = ""  # why that box was left out, if it did reach the threshold


class Counts:
    """By name, in the order in which the names came up. A bare text counts under the phrases that were found in it."""

    def __init__(self) -> None:
        self._counts: dict[str, Count] = {}
        self._answered: set[str] = set()

    def add(
        self,
        asked: Collection[str],
        found: Collection[tuple[str, int | None]],
        best: Mapping[str, float],
        text: str = "",
        left_out: Mapping[str, str] | None = None,
    ) -> None:
        """One result: its classes or given phrases, each box's name and track, and the best score of each name.

        `left_out` says, by name, why a box that reached the threshold may be missing from `found`.
        """
        for name in asked or [text]:
            count = self._counts.setdefault(name, Count())
            scored = name if asked else max(best, key=best.__getitem__, default="")
            if best.get(scored, 0) > count.best:
                count.best, count.cause = best[scored], (left_out or {}).get(scored, "")
        for name, track_id in found:
            count = self._counts.setdefault(name, Count())
            count.boxes += 1
            count.tracks.update([track_id] if track_id else [])
        self._answered.update([text] if found and not asked else [])

    def add_result(self, result: Result) -> None:
        """Count the boxes that a thresholded result shows."""
        request, shown = result.request, result.shown
        ids = [None] * len(shown.scores) if shown.track_ids is None else shown.track_ids
        found = list(zip(shown.phrases(request.text), ids, strict=True))
        self.add(request.names, found, result.best_scores(), request.text, result.left_out)

    def __iter__(self) -> Iterator[tuple[str, Count]]:
        return ((name, count) for name, count in self._counts.items() if count.boxes or name not in self._answered)

    def __bool__(self) -> bool:
        return bool(self._counts)
