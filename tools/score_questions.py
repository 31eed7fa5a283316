"""The scores of the open models' cards for any model: questions of several kinds, and optionally other data sets.

QUESTIONS are JSONL files with one phrase a line. An id starts with the question's kind and "_". A question without
a box is about something absent.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from mmground.errors import report_errors_briefly
from mmground.formats import Records, read_records
from mmground.formats.predictions import read_predictions
from mmground.scoring.boxes import box_iou
from mmground.scoring.evaluation import Evaluation, evaluate
from mmground.scoring.intervals import Scorer, confidence_intervals
from mmground.toolkit.cli.model_options import add_model_arguments, load_inferencer
from mmground.toolkit.inference.dataset_runs import predict_records

HEADLINE = ("any_box/R@1", "CMAP50", "phrase_AP50", "bbox/AP50", "bbox/AP")


def best_boxes(records: Records, path: Path) -> tuple[np.ndarray, ...]:
    """Each question's kind, whether it has a box, its best score, and whether the best box has an IoU of 0.5."""
    rows = []
    for record, (_, found) in zip(records, read_predictions(path), strict=True):
        truth = np.reshape([item["bbox"] for item in record["instances"]], (-1, 4))
        is_right = box_iou(found.boxes[:1], truth).max(initial=0) >= 0.5
        rows.append((record["img_id"].partition("_")[0], len(truth) > 0, found.scores.max(initial=0), is_right))
    return tuple(map(np.array, zip(*rows, strict=True)))


def question_scores(answers: tuple[np.ndarray, ...], threshold: float, weights: np.ndarray | None) -> dict[str, float]:
    (kinds, has_box, scores, hits), shares = answers, {}
    of_kind = {kind: (kinds == kind) * (1 if weights is None else weights) for kind in sorted(set(kinds))}
    for kind, own in of_kind.items():
        if has_box[kinds == kind].any():
            shares[f"{kind} ({(kinds == kind).sum()}): the best box is right"] = np.average(hits, weights=own)
        shares[f"{kind} ({(kinds == kind).sum()}): a box from {threshold:g}"] = np.average(
            scores >= threshold, weights=own
        )
    if {"present", "absent"} <= of_kind.keys():
        present, absent, wins = of_kind["present"], of_kind["absent"], (np.sign(scores[:, None] - scores) + 1) / 2
        shares["present against absent: AUROC"] = present @ wins @ absent / (present.sum() * absent.sum())
    return {name: 100 * float(share) for name, share in shares.items()}


def report(scorer: Scorer, records: Records | Evaluation, resamples: int) -> None:
    intervals = confidence_intervals(scorer, records.image_numbers, resamples)
    for name, value in scorer(None).items():
        print("{:48} {:.1f} ({:.1f} to {:.1f})".format(name, value, *intervals[name]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, nargs="*", metavar="QUESTIONS")
    parser.add_argument(
        "--data", nargs="+", action="append", default=[], metavar="DATA [SPLIT]", help="may be repeated"
    )
    parser.add_argument("--out-dir", type=Path, required=True, help="gets the predictions")
    parser.add_argument("--resamples", type=int, default=400, help="for the 95%% intervals (default: %(default)s)")
    add_model_arguments(parser)
    args = parser.parse_args()
    report_errors_briefly()
    inferencer = load_inferencer(args, show_progress=True, cache_bytes=2**30)  # the files share their photographs
    for path in args.questions:
        predict_records(inferencer, records := read_records(path), out := args.out_dir / path.name)
        report(partial(question_scores, best_boxes(records, out), inferencer.score_threshold), records, args.resamples)
    for number, source in enumerate(args.data):
        predict_records(inferencer, records := read_records(*source), out := args.out_dir / f"data_{number}.jsonl")
        result = evaluate(records, out)
        tables = [result.box_table] if result.box_table else [result.cmap_table, result.hit_rates[0]]
        print(*source)

        def headline(weights: np.ndarray | None, tables: list = tables) -> dict[str, float]:
            return {
                name: value for table in tables for name, value in table.scores(weights).items() if name in HEADLINE
            }

        report(headline, result, args.resamples)


if __name__ == "__main__":
    main()
