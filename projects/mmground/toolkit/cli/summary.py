"""An inferencer's result as lines for people."""

import sys
from collections.abc import Mapping, Sequence
from decimal import ROUND_DOWN, Context
from typing import Any

from mmground.toolkit.cli.data_options import printable
from mmground.toolkit.inference.counts import Count, Counts
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.inference.postprocessing.tile_merger import Tile

_NAMED = 20  # of the classes that were not found


def summarise(result: Mapping[str, Any], best: float | None = None) -> list[str]:
    """The score, box and phrase of each answer, then what was not found. `best` is the best score of any box."""
    threshold, named = result["threshold"], result.get("class_thresholds", {})
    if "phrases" in result:
        lines = []
        for given in result["phrases"]:
            found = zip(given["scores"], given["boxes"], strict=True)
            lines += [_line(score, box, given["phrase"]) for score, box in found]
            if not given["boxes"]:
                lines.append(f"no box reaches {named.get(given['phrase'], threshold):g} for: {given['phrase']}")
        return lines
    lines = [_line(item["score"], item["box"], item.get("phrase", "")) for item in result["predictions"]]
    if not lines:
        nearest = "" if best is None else f"; the best score is {_rounded_down(best):g}"
        return [f"no box reaches {'its threshold' if named else f'the threshold of {threshold:g}'}{nearest}"]
    labels = {item.get("label") for item in result["predictions"]}
    if absent := [name for name in result.get("classes", ()) if name not in labels]:
        more = f" and {len(absent) - _NAMED:,} more" if len(absent) > _NAMED else ""
        least = "its threshold" if named else f"{threshold:g}"
        lines.append(f"no box reaches {least} for: {', '.join(absent[:_NAMED])}{more}")
    return lines


def _line(score: float, box: Sequence[float], phrase: str) -> str:
    return f"{score:.2f}  [{', '.join(f'{side:4.0f}' for side in box)}]  {phrase}"


def _counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def count_lines(counts: Counts, steps: PostProcessing, own_tile: Tile) -> list[str]:
    """The end of a run: how many of each name, and for what was not found its best score and what to try."""

    def line(name: str, count: Count) -> str:
        if not count.boxes:
            cause = f", but {count.cause}" if count.cause else ""
            return f"  {name[:200]}: none; the best score is {_rounded_down(count.best):g}{cause}"
        tracks = f" in {_counted(len(count.tracks), 'track', 'tracks')}" if steps.track else ""
        return f"  {name[:200]}: {_counted(count.boxes, 'box', 'boxes')}{tracks}"

    found = [(name, count) for name, count in counts if count.boxes]
    absent = sorted(((name, count) for name, count in counts if not count.boxes), key=lambda pair: -pair[1].best)
    lines = ["Counts:" if found else "Nothing was found:", *(line(*pair) for pair in [*found, *absent[:_NAMED]])]
    if len(absent) > _NAMED:
        lines.append(f"  and none of {len(absent) - _NAMED:,} more")
    if absent and not found:
        best, hints = absent[0][1], []
        if not best.cause and (lower := float(f"{0.8 * best.best:.1g}")) > 0:
            hints.append(f"--threshold {lower:g}")
        if not (steps.tile or own_tile):
            hints.append("--tile auto for small things")
        lines.append(f"Try {', '.join([*hints, 'plainer words'])}, or --like with a marked example")
        if steps.track:
            lines.append("With --track, an object counts only once it is in several frames in a row")
    return lines if counts else []


def _rounded_down(score: float) -> float:
    """To two digits, so that a score just under the threshold does not seem to reach it."""
    return float(Context(2, ROUND_DOWN).create_decimal(f"{score:.6g}"))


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
