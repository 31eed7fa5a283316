"""`mmground eval`: score a model, or a predictions file with no model and no images."""

import argparse
import json
import math
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mmground.errors import GroundingError, counted, warn
from mmground.formats import Records
from mmground.scoring import benchmarks, intervals, recall, referring
from mmground.scoring.diagnosis import PRCurve, error_report
from mmground.scoring.evaluation import Evaluation, evaluate
from mmground.toolkit.cli import data_options, model_options
from mmground.toolkit.cli.class_scores import class_details, class_lines
from mmground.toolkit.cli.data_options import option_group, positive_integer
from mmground.toolkit.cli.output_options import add_json, add_overwrite
from mmground.toolkit.cli.tables import aligned
from mmground.toolkit.inference.thresholds import OTHERS, Threshold, by_name, check_threshold, settle
from mmground.toolkit.outputs import Output

CONFUSION = Path("outputs", "confusion.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data_options.add_source_arguments(parser)
    meaning = "from predict or label, or COCO, MDETR or GLIP results; or give --model"
    # With nargs="?", argparse would not find PRED behind an option.
    parser.add_argument("predictions", metavar="PRED", type=Path, help=meaning).required = False
    data_options.add_view_arguments(parser)

    group = option_group(parser, "metrics")
    group.add_argument("--partial", action="store_true", help="score only the samples that PRED has")
    model_options.add_threshold(group, "count boxes from this score up (default: the model's, or else the best F1's)")
    group.add_argument("--topk", type=_counts, default=recall.TOP_K, metavar="K,K", help="ranks (default: 1,5,10)")
    group.add_argument("--iou-type", choices=referring.OVERLAPS, default="iou", help="for referring accuracy")
    meaning = "refcoco (default), refcocog, referit, or each bin's most words, such as 2,3,5"
    group.add_argument("--length-bins", type=_length_bins, default="refcoco", metavar="BINS", help=meaning)

    group = option_group(parser, "confidence intervals")
    group.add_argument("--intervals", action="store_true", help="add 95%% intervals, by resampling images")
    group.add_argument("--compare", type=Path, metavar="BASELINE", help="a paired comparison with another file")
    group.add_argument("--resamples", type=positive_integer, default=intervals.RESAMPLES, help="default: %(default)s")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="the resampling's seed (default: 0)")

    group = option_group(parser, "output")
    group.add_argument("--plot", type=Path, metavar="FILE", help="draw precision against recall (.png, .pdf, .svg)")
    meaning = f"draw the classes' confusion matrix (default: {CONFUSION.as_posix()}, for --model without --json)"
    group.add_argument("--confusion", type=Path, metavar="FILE", help=meaning)
    add_json(parser)
    add_overwrite(parser)
    model_options.add_model_arguments(parser, None)
    model_options.add_batch_size(parser)
    model_options.add_steps(parser, for_videos=False)


def _length_bins(text: str) -> str | tuple[int, ...]:
    return text if text in referring.LENGTH_BINS else _counts(text)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(positive_integer(part.strip()) for part in text.split(","))


def run(args: argparse.Namespace) -> int:
    if args.seed < 0:
        raise GroundingError("--seed must not be negative")
    if (args.predictions is None) == (args.model is None):
        raise GroundingError("say what to score: give either a file of predictions or --model")
    if args.predictions and (args.masks or args.tile):
        raise GroundingError("--masks and --tile are for --model; the masks that a file has are always scored")
    threshold, inputs = _threshold(args), (args.data, args.predictions, args.compare)
    plot = args.plot and Output.file(args.plot, "eval", args.overwrite, inputs)
    records = data_options.read_viewed(args)
    is_plain = args.view == "caption" and not args.whole_caption
    benchmark = benchmarks.benchmark_of(records[0])
    classes = records.source.classes if records.source and is_plain and not benchmark else ()
    if benchmark and (args.confusion or args.plot or isinstance(threshold, dict)):
        raise GroundingError(f"{args.data}: a benchmark's own scores have no --confusion, --plot or --threshold NAME=T")
    if not classes and (args.confusion or isinstance(threshold, dict)):
        raise GroundingError(f"{args.data}: --confusion and --threshold NAME=T are for data that has classes")
    check_threshold(threshold if isinstance(threshold, dict) else None, classes)
    picture = args.confusion or (CONFUSION if classes and args.model and not args.json else None)
    confusion = picture and Output.file(picture, "eval", args.overwrite, inputs)
    target_score = by_name(threshold).get(OTHERS, benchmarks.TARGET_SCORE)
    as_captions = bool(args.json or args.plot or not classes)  # the table of classes shows no score of captions
    options = (args.partial, args.iou_type, args.topk, args.length_bins, target_score, as_captions)
    ours = _of_model(args, records, options) if args.model else evaluate(records, args.predictions, *options)
    pool = ours.box_table.pooled() if ours.box_table else ours.cmap_table and ours.cmap_table.pairs
    best = PRCurve.of(pool).best_f1() if pool else None
    known = by_name(threshold).get(OTHERS, ours.provenance.threshold)
    default = best["threshold"] if known is None and best else known
    least = settle(threshold, default or 0, ours.provenance.class_thresholds, {name: name for name in classes})
    baseline = None if args.compare is None else evaluate(records, args.compare, *options)
    if baseline is not None and baseline.rows != ours.rows:
        lone = records[min(set(baseline.rows) ^ set(ours.rows))]["img_id"]
        raise GroundingError(
            f"{args.predictions or args.model} and {args.compare} cannot be paired: only one has sample {lone!r}"
        )
    notes = [*ours.notes, *(baseline.notes if baseline else ())]
    sys.stderr.writelines(f"{data_options.printable(note)}\n" for note in notes)
    scores, details = ours.scores(), _details(args, ours, baseline, len(records), default)
    if pool:
        details |= {"threshold": default, "threshold_is_best_f1": known is None and best is not None}
    if benchmark == "grefcoco":
        details["threshold"] = target_score
    if classes and ours.detections:
        details |= class_details(ours, classes, [least.of(name) for name in classes]) | {"best_box_f1": best}
    details["caveats"] = _caveats("The predictions", ours)
    details["caveats"] += _caveats("The baseline's predictions", baseline) if baseline else []
    if args.predictions and not any(scores.values()):
        details["caveats"].append("Every score is 0. Check that the boxes are in the pixels of the original images.")
    if plot:
        _plot(args, plot, ours, baseline)
    if args.json:
        print(json.dumps(scores | details, allow_nan=False))
    else:
        print("\n".join(map(data_options.printable, _lines(scores, details, ours))))
    if confusion and "confusion" in details:
        _draw_confusion(confusion, details)
    return 0


def _threshold(args: argparse.Namespace) -> Threshold:
    """A file's scores may be on any scale, so a plain number need not lie from 0 to 1."""
    with suppress(ValueError):
        if args.predictions and len(args.threshold or ()) == 1 and math.isfinite(value := float(args.threshold[0])):
            return value
    return model_options.given_threshold(args)


def _of_model(args: argparse.Namespace, records: Records, options: tuple[Any, ...]) -> Evaluation:
    steps = model_options.given_steps(args)
    with model_options.logs_on_stderr(), tempfile.TemporaryDirectory() as folder:
        inferencer, path = model_options.load_any_inferencer(args, show_progress=True), Path(folder, "pred.jsonl")

        from mmground.toolkit.inference.dataset_runs import predict_records

        on_bad = (lambda _, error: warn(f"{error}; the sample counts as a miss")) if args.skip_bad_samples else None
        predict_records(inferencer, records, path, args.batch_size, on_bad=on_bad, steps=steps)
        return evaluate(records, path, *options)


def _caveats(whose: str, result: Evaluation) -> list[str]:
    """Why the scores may be under the model's."""
    caveats = []
    if (lowest := result.provenance.cut_at) is not None and result.benchmark != "grefcoco":
        caveats.append(
            f"{whose} have no box under a score of {lowest:.4g}. AP needs those boxes too, so after a threshold it is "
            "lower than the model's. For that, use --model, `predict`, or `label --threshold 0 --all-labels`."
        )
    if skipped := result.provenance.skipped:
        caveats.append(f"{whose} lack {counted(skipped, 'sample')} that had to be skipped. Each counts as a miss.")
    return caveats


def _lines(scores: dict[str, float], details: dict[str, Any], ours: Evaluation) -> list[str]:
    caveats = ["", *details["caveats"]] if details["caveats"] else []
    if "by_class" not in details:
        table, closing = _score_table(scores, details), _threshold_lines(details, details.get("best_f1"))
        return [*_heading(details, ours), "", *table, *caveats, *_error_table(details), *closing]
    has_more = "intervals" in details or "comparison" in details  # than the table of classes shows
    of_classes = {name: value for name, value in scores.items() if "bbox/" in name or "segm/" in name}
    shown = {name: value for name, value in of_classes.items() if has_more or name.count("/") == 1}
    table = [_heading(details, ours)[0], "", *_score_table(shown, details), *caveats]
    return [*table, *class_lines(scores, details, _threshold_lines(details, details["best_box_f1"]))]


def _threshold_lines(details: dict[str, Any], best: dict[str, float] | None) -> list[str]:
    if best is None:
        return []
    lines = [
        f"Best F1: {best['f1']:.2f} at threshold {best['threshold']:.4g} "
        f"(precision {best['precision']:.2f}, recall {best['recall']:.2f}), chosen on the scored data"
    ]
    if details["threshold_is_best_f1"]:
        lines.append(
            "The file does not tell the model's threshold, so the figures above are at this best one, and are "
            "optimistic. Give the model's with --threshold."
        )
    return lines


def _draw_confusion(output: Output, details: dict[str, Any]) -> None:
    from mmground.scoring.plot import plot_confusion  # matplotlib takes a second to import

    with output.replacing() as path:
        plot_confusion(np.array(details["confusion"]), list(details["by_class"]), path)
    print(data_options.printable(f"Wrote {output.path}"), file=sys.stderr)


def _details(
    args: argparse.Namespace, ours: Evaluation, baseline: Evaluation | None, total: int, threshold: float | None
) -> dict[str, Any]:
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
        details |= error_report(ours.cmap_table.pairs, ours.diagnoses, threshold)
    resampling = (ours.image_numbers, args.resamples, args.seed)
    scorer = intervals.remembering(ours.scores) if args.intervals and baseline else ours.scores
    if args.intervals:
        details["intervals"] = intervals.confidence_intervals(scorer, *resampling)
    if baseline is not None:
        comparison = intervals.paired_comparison(scorer, baseline.scores, *resampling)
        details["comparison"] = {name: asdict(difference) for name, difference in comparison.items()}
    return details


def _plot(args: argparse.Namespace, output: Output, ours: Evaluation, baseline: Evaluation | None) -> None:
    from mmground.scoring.plot import plot_curves  # matplotlib takes a second to import

    if ours.cmap_table is None:
        raise GroundingError(f"{args.predictions}: the plot is of CMAP50, which needs spans, and this file has none")
    curves = {str(args.predictions or args.model): PRCurve.of(ours.cmap_table.pairs)}
    if baseline is not None and baseline.cmap_table is not None:
        curves[str(args.compare)] = PRCurve.of(baseline.cmap_table.pairs)
    with output.replacing() as path:
        plot_curves(curves, "Dual IoU ≥ 0.5" + (", from given phrases" if ours.uses_given_phrases else ""), path)


def _heading(details: dict[str, Any], ours: Evaluation) -> list[str]:
    if details["partial"]:
        lines = [f"Partial score: only {details['samples']:,} of {details['dataset_samples']:,} samples."]
    else:
        lines = [f"Scored all {counted(details['samples'], 'sample')}."]
    if sets := details.get("sets"):
        sizes = ", ".join(f"{name} ({count:,})" for name, count in sets.items())
        others = "the mean over the sets" if ours.benchmark == "sets" else "of all together"
        lines.append(f"Each set has its own scores: {sizes}. Those without a set's name are {others}.")
    if ours.benchmark == "grefcoco":
        lines.append(f"A box counts from a score of {details['threshold']:g}; --threshold changes that.")
    if ours.cmap_table is None and not ours.benchmark:
        lines.append("The file has no spans, so phrase extraction is not scored.")
    if ours.uses_given_phrases:
        lines.append("These scores come from given phrases.")
    return lines


def _score_table(scores: dict[str, float], details: dict[str, Any]) -> list[str]:
    rows = [["", "%", "hits" if scores.keys() & details["counts"] else ""]]
    if "intervals" in details:
        rows[0].append("95% interval")
    if "comparison" in details:
        rows[0] += ["baseline", "difference", "its 95% interval", "relative gain"]
    for name, value in scores.items():
        row = [name, f"{value:.2f}", "/".join(map(str, details["counts"].get(name, ())))]
        if "intervals" in details:
            row.append(_interval(details["intervals"].get(name), ".2f"))
        if paired := details.get("comparison", {}).get(name):
            gain = "" if paired["relative_gain"] is None else f"{paired['relative_gain']:+.1f}%"
            row += [f"{paired['baseline']:.2f}", f"{paired['difference']:+.2f}"]
            row += [_interval(paired["interval"], "+.2f"), gain]
        rows.append(row)
    return aligned(rows)


def _error_table(details: dict[str, Any]) -> list[str]:
    if "errors" not in details:
        return []
    level = "any score" if details["threshold"] is None else f"score >= {details['threshold']:.4g}"
    rows = [["Why CMAP50 was lost", "in all", level, "gain without"]]
    for name, error in details["errors"].items():
        counts = f"{error['count']:,}", f"{error['at_threshold']:,}"
        rows.append([name.replace("_", " "), *counts, f"{error['gain']:+.2f}"])
    lines = ["", *aligned(rows), ""]
    if (alarms := details["false_alarms"])["rate"] is not None:
        phrases = counted(alarms["phrases_without_a_box"], "phrase that has", "phrases that have")
        lines.append(f"False alarms at {level}: {alarms['count']:,} of {phrases} no box ({alarms['rate']:.2f}%)")
    return lines


def _interval(bounds: intervals.Interval | None, style: str) -> str:
    return f"{bounds[0]:{style}} to {bounds[1]:{style}}" if bounds else ""
