"""An inferencer's result as lines for people."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mmground.apis.counts import Count, Counts
from mmground.cli.data_options import printable
from mmground.steps.options import Steps
from mmground.steps.tiles import Tile

_NAMED = 20  # of the classes that were not found


def summarise(result: Mapping[str, Any], best: float | None = None) -> list[str]:
    """The score, box and phrase of each answer, then what was not found. `best` is the best score of any box."""
    threshold, own = result["threshold"], result.get("class_thresholds", {})
    if "phrases" in result:
        lines = []
        for given in result["phrases"]:
            found = zip(given["scores"], given["boxes"], strict=True)
            lines += [_line(score, box, given["phrase"]) for score, box in found]
            if not given["boxes"]:
                lines.append(f"no box reaches {own.get(given['phrase'], threshold):g} for: {given['phrase']}")
        return lines
    lines = [_line(item["score"], item["box"], item.get("phrase", "")) for item in result["predictions"]]
    if not lines:
        nearest = "" if best is None else f"; the best score is {best:.2f}"
        return [f"no box reaches {'its threshold' if own else f'the threshold of {threshold:g}'}{nearest}"]
    labels = {item.get("label") for item in result["predictions"]}
    if absent := [name for name in result.get("classes", ()) if name not in labels]:
        more = f" and {len(absent) - _NAMED:,} more" if len(absent) > _NAMED else ""
        least = "its threshold" if own else f"{threshold:g}"
        lines.append(f"no box reaches {least} for: {', '.join(absent[:_NAMED])}{more}")
    return lines


def _line(score: float, box: Sequence[float], phrase: str) -> str:
    return f"{score:.2f}  [{', '.join(f'{side:4.0f}' for side in box)}]  {phrase}"


def _counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def count_lines(counts: Counts, steps: Steps, own_tile: Tile) -> list[str]:
    """The end of a run: how many of each name, and for what was not found its best score and what to try."""

    def line(name: str, count: Count) -> str:
        tracks = f" in {_counted(len(count.tracks), 'track', 'tracks')}" * steps.track
        return f"  {name[:200]}: {_counted(count.boxes, 'box', 'boxes')}{tracks}"

    lines = [line(name, count) for name, count in counts if count.boxes]
    absent = sorted(((name, own.best) for name, own in counts if not own.boxes), key=lambda pair: -pair[1])
    heading = "Counts:" if lines else "Nothing was found:"
    lines += [f"  {name[:200]}: none; the best score is {best:.2g}" for name, best in absent[:_NAMED]]
    lines += [f"  and none of {len(absent) - _NAMED:,} more"] * (len(absent) > _NAMED)
    if absent and not any(count.boxes for _, count in counts):
        lower = float(f"{0.8 * absent[0][1]:.1g}")
        hints = [f"--threshold {lower:g}"] * (lower > 0) + ["--tile auto for small things"] * (
            not (steps.tile or own_tile)
        )
        lines.append(f"Try {', '.join([*hints, 'plainer words'])}, or --like with a marked example")
        lines += ["With --track, a thing counts only once it is in two frames in a row"] * steps.track
    return [heading, *lines] if counts else []


def report_bad_files(faults: Sequence[str]) -> int:
    """List what a command had to pass over, and give its exit status."""
    if faults:
        print(
            f"{len(faults):,} could not be answered:",
            *(f"  {printable(fault)}" for fault in faults),
            sep="\n",
            file=sys.stderr,
        )
    return 2 if faults else 0
