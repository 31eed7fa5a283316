"""An inferencer's result as lines for people."""

import sys
from collections.abc import Sequence
from decimal import ROUND_DOWN, Context

from mmground.errors import counted
from mmground.formats.predictions import Predictions
from mmground.toolkit.cli.data_options import printable
from mmground.toolkit.inference.counts import Count, Counts
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.inference.postprocessing.tile_merger import Tile
from mmground.toolkit.inference.results import Result

_NAMED = 20  # of the classes that were not found


def summarise(result: Result) -> list[str]:
    """A heading, the score, box and phrase of each prediction, and then what was not found."""
    request, thresholds = result.request, result.thresholds
    lines, found = [], result.predictions.phrases(request.text)
    if result.of_phrases:
        for name, boxes in zip(request.names, result.of_phrases, strict=True):
            lines += _box_lines(boxes, request.text) or [f"no box reaches {thresholds.of(name):g} for: {name}"]
    elif not found:
        best = result.best_scores().values()
        least = "its threshold" if thresholds.named else f"the threshold of {thresholds.default:g}"
        lines = [f"no box reaches {least}" + (f"; the best score is {_rounded_down(max(best)):g}" if best else "")]
    else:
        lines = _box_lines(result.predictions, request.text)
        if absent := [name for name in request.names if name not in found]:
            more = f" and {len(absent) - _NAMED:,} more" if len(absent) > _NAMED else ""
            least = "its threshold" if thresholds.named else f"{thresholds.default:g}"
            lines.append(f"no box reaches {least} for: {', '.join(absent[:_NAMED])}{more}")
    frame = f", frame {request.metainfo['frame']}" if "frame" in request.metainfo else ""
    heading = f"{request.image_path}{frame}: {request.text[:200] if request.class_prompts else request.text}"
    return [heading, *(f"  {line}" for line in lines)]


def _box_lines(predictions: Predictions, text: str) -> list[str]:
    rows = zip(predictions.scores, predictions.boxes, predictions.phrases(text), strict=True)
    return [f"{score:.2f}  [{', '.join(f'{side:4.0f}' for side in box)}]  {phrase}" for score, box, phrase in rows]


def count_lines(counts: Counts, steps: PostProcessing, model_tile: Tile) -> list[str]:
    """The end of a run: how many of each name, and for what was not found its best score and what to try."""

    def line(name: str, count: Count) -> str:
        if not count.boxes:
            cause = f", but {count.cause}" if count.cause else ""
            return f"  {name[:200]}: none; the best score is {_rounded_down(count.best):g}{cause}"
        tracks = f" in {counted(len(count.tracks), 'track')}" if steps.track else ""
        return f"  {name[:200]}: {counted(count.boxes, 'box')}{tracks}"

    found = [(name, count) for name, count in counts if count.boxes]
    absent = sorted(((name, count) for name, count in counts if not count.boxes), key=lambda pair: -pair[1].best)
    lines = ["Counts:" if found else "Nothing was found:", *(line(*pair) for pair in [*found, *absent[:_NAMED]])]
    if len(absent) > _NAMED:
        lines.append(f"  and none of {len(absent) - _NAMED:,} more")
    if absent and not found:
        best, hints = absent[0][1], []
        if not best.cause and (lower := float(f"{0.8 * best.best:.1g}")) > 0:
            hints.append(f"--threshold {lower:g}")
        if not (steps.tile or model_tile):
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
