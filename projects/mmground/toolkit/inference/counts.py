"""How many objects of each class or phrase a run has found."""

from collections.abc import Iterator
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
        self._with_boxes: set[str] = set()  # bare texts in which some phrase was found

    def add_result(self, result: Result) -> None:
        """Count the boxes that a thresholded result shows."""
        text, names, shown, best = result.request.text, result.request.names, result.shown, result.best_scores()
        for name in names or [text]:
            count = self._counts.setdefault(name, Count())
            scored = name if names else max(best, key=best.__getitem__, default="")
            if best.get(scored, 0) > count.best:
                count.best, count.cause = best[scored], result.left_out.get(scored, "")
        for row, name in enumerate(shown.phrases(text)):
            count = self._counts.setdefault(name, Count())
            count.boxes += 1
            count.tracks.update(() if shown.track_ids is None else [int(shown.track_ids[row])])
        if shown.spans and not names:
            self._with_boxes.add(text)

    def __iter__(self) -> Iterator[tuple[str, Count]]:
        return ((name, count) for name, count in self._counts.items() if count.boxes or name not in self._with_boxes)

    def __bool__(self) -> bool:
        return bool(self._counts)
