"""`mmground eval`: score a predictions file, with no model and no images."""

import argparse
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmground.cli import data_options
from mmground.cli.data_options import positive_integer
from mmground.cli.output_options import add_overwrite
from mmground.errors import GroundingError
from mmground.outputs import Output
from mmground.scoring import intervals, recall, referring
from mmground.scoring.diagnosis import Curve, error_report
from mmground.scoring.evaluation import Evaluation, evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data_options.add_source_arguments(parser)
    parser.add_argument(
        "predictions", metavar="PRED", type=Path, help="from predict or label, or results of MDETR or GLIP"
    )
    data_options.add_view_arguments(parser)
    parser.add_argument("--partial", action="store_true", help="score only the samples that PRED has")
    parser.add_argument("--topk", type=_counts, default=recall.TOP_K, metavar="K,K", help="default: 1,5,10")
    parser.add_argument("--iou-type", choices=list(referring.OVERLAPS), default="iou", help="of referring accuracy")
    parser.add_argument(
        "--length-bins",
        type=lambda text: text if text in referring.LENGTH_BINS else _counts(text),
        default="refcoco",
        metavar="BINS",
        help="refcoco (the default), refcocog, referit, or the most words in each bin, such as 2,3,5",
    )
    parser.add_argument("--intervals", action="store_true", help="add 95%% intervals, by resampling images")
    parser.add_argument("--compare", type=Path, metavar="BASELINE", help="a paired comparison with another file")
    parser.add_argument("--resamples", type=positive_integer, default=intervals.RESAMPLES, help="default: 1000")
    parser.add_argument("--seed", type=int, default=0, help="of the resampling (default: 0)")
    parser.add_argument("--threshold", type=float, help="count errors from this score up (default: the best F1's)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw precision against recall (.png, .pdf, .svg)")
    add_overwrite(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _counts(text: str) -> tuple[int, ...]:
    return tuple(positive_integer(part.strip()) for part in text.split(","))


def run(args: argparse.Namespace) -> int:
    if args.seed < 0 or not math.isfinite(args.threshold or 0):
        raise GroundingError("--seed must not be negative, and --threshold must be finite")
    plot = args.plot and Output.file(args.plot, "eval", args.overwrite, (args.data, args.predictions, args.compare))
    records = data_options.read_viewed(args)
    options = (args.partial, args.iou_type, args.topk, args.length_bins)
    ours = evaluate(records, args.predictions, *options)
    baseline = None if args.compare is None else evaluate(records, args.compare, *options)
    if baseline is not None and baseline.rows != ours.rows:
        lone = records[min(set(baseline.rows) ^ set(ours.rows))]["img_id"]
        raise GroundingError(f"{args.predictions} and {args.compare} cannot be paired: only one has sample {lone!r}")
    sys.stderr.writelines(f"{data_options.printable(note)}\n" for note in ours.notes)
    scores = ours.scores()
    details = _details(args, ours, baseline, len(records))
    if plot:
        _plot(args, plot, ours, baseline)
    if args.json:
        print(json.dumps(scores | details, allow_nan=False))
    else:
        lines = [*_heading(details, ours), "", *_score_table(scores, details), *_error_table(details)]
        print("\n".join(map(data_options.printable, lines)))
    return 0


def _details(args: argparse.Namespace, ours: Evaluation, baseline: Evaluation | None, total: int) -> dict[str, Any]:
    details: dict[str, Any] = {
        "samples": len(ours.rows),
        "dataset_samples": total,
        "partial": len(ours.rows) < total,
        "uses_given_phrases": ours.uses_given_phrases,
        "counts": ours.counts(),
    }
    if ours.sets:
        details["sets"] = {name: int(is_member.sum()) for name, is_member in ours.sets.items()}
    if ours.cmap_table:
        details |= error_report(ours.cmap_table.pairs, ours.diagnoses, args.threshold)
    resampling = (ours.image_numbers, args.resamples, args.seed)
    if args.intervals:
        details["intervals"] = intervals.confidence_intervals(ours.scores, *resampling)
    if baseline is not None:
        comparison = intervals.paired_comparison(ours.scores, baseline.scores, *resampling)
        details["comparison"] = {name: asdict(difference) for name, difference in comparison.items()}
    return details


def _plot(args: argparse.Namespace, output: Output, ours: Evaluation, baseline: Evaluation | None) -> None:
    from mmground.scoring.plot import plot_curves  # matplotlib takes a second to import

    if ours.cmap_table is None:
        raise GroundingError(f"{args.predictions}: the plot is of CMAP50, which needs spans, and this file has none")
    curves = {str(args.predictions): Curve.of(ours.cmap_table.pairs)}
    if baseline is not None and baseline.cmap_table is not None:
        curves[str(args.compare)] = Curve.of(baseline.cmap_table.pairs)
    with output.replacing() as path:
        plot_curves(curves, "Dual IoU ≥ 0.5" + ", from given phrases" * ours.uses_given_phrases, path)


def _heading(details: dict[str, Any], ours: Evaluation) -> list[str]:
    if details["partial"]:
        lines = [f"Partial score: only {details['samples']:,} of {details['dataset_samples']:,} samples."]
    else:
        lines = [f"Scored all {details['samples']:,} samples."]
    if sets := details.get("sets"):
        sizes = ", ".join(f"{name} ({count:,})" for name, count in sets.items())
        lines.append(f"Each set has its own scores: {sizes}. Those without a set's name are of all together.")
    if ours.cmap_table is None:
        lines.append("The file has no spans, so phrase extraction is not scored.")
    if ours.uses_given_phrases:
        lines.append("These scores come from given phrases.")
    return lines


def _score_table(scores: dict[str, float], details: dict[str, Any]) -> list[str]:
    rows = [["", "%", "hits"] + ["95% interval"] * ("intervals" in details)]
    rows[0] += ["baseline", "difference", "its 95% interval", "relative gain"] * ("comparison" in details)
    for name, value in scores.items():
        row = [name, f"{value:.2f}", "/".join(map(str, details["counts"].get(name, ())))]
        if "intervals" in details:
            row.append(_interval(details["intervals"].get(name), ".2f"))
        if paired := details.get("comparison", {}).get(name):
            gain = "" if paired["relative_gain"] is None else f"{paired['relative_gain']:+.1f}%"
            row += [f"{paired['baseline']:.2f}", f"{paired['difference']:+.2f}"]
            row += [_interval(paired["interval"], "+.2f"), gain]
        rows.append(row)
    return _aligned(rows)


def _error_table(details: dict[str, Any]) -> list[str]:
    if "errors" not in details:
        return []
    level = "any score" if details["threshold"] is None else f"score >= {details['threshold']:.4g}"
    rows = [["Why CMAP50 was lost", "in all", level, "gain without"]]
    for name, error in details["errors"].items():
        rows.append(
            [name.replace("_", " "), f"{error['count']:,}", f"{error['at_threshold']:,}", f"{error['gain']:+.2f}"]
        )
    lines = ["", *_aligned(rows), ""]
    if best := details["best_f1"]:
        lines.append(
            f"Best F1: {best['f1']:.2f} at threshold {best['threshold']:.4g} "
            f"(precision {best['precision']:.2f}, recall {best['recall']:.2f})"
        )
    if (alarms := details["false_alarms"])["rate"] is not None:
        lines.append(
            f"False alarms at {level}: {alarms['count']:,} of {alarms['phrases_without_a_box']:,} phrases "
            f"that have no box ({alarms['rate']:.2f}%)"
        )
    return lines


def _interval(bounds: intervals.Interval | None, style: str) -> str:
    return f"{bounds[0]:{style}} to {bounds[1]:{style}}" if bounds else ""


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
