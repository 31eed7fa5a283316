"""What `mmground eval` says of data that has classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmground.scoring.confusion import class_report, confusion_matrix
from mmground.scoring.evaluation import Evaluation
from mmground.toolkit.cli.tables import aligned

_WIDEST_MATRIX, _LISTED_CONFUSIONS, _NOTHING = 12, 10, "(nothing)"


def class_details(ours: Evaluation, names: Sequence[str], thresholds: Sequence[float]) -> dict[str, Any]:
    matrix = confusion_matrix(ours.detections, thresholds)
    return {"by_class": class_report(matrix, names, thresholds), "confusion": matrix.tolist()}


def class_lines(scores: Mapping[str, float], details: Mapping[str, Any], footnotes: Sequence[str]) -> list[str]:
    """A row for each class that has a box or a prediction, the footnotes of that table, and the classes' confusion."""
    shown = {name: report for name, report in details["by_class"].items() if report["boxes"] or report["predicted"]}
    columns = {"AP50": "bbox/AP50", "AP": "bbox/AP"} | ({"mask AP": "segm/AP"} if "segm/AP" in scores else {})
    threshold = "best threshold" if details["threshold_is_best_f1"] else "threshold"
    rows = [["class", "boxes", *columns, threshold, "precision", "recall"]]
    for name, report in shown.items():
        precisions = (_percent(scores.get(f"{kind}/{name}")) for kind in columns.values())
        at_threshold = (f"{report['threshold']:.4g}", _percent(report["precision"]), _percent(report["recall"]))
        rows.append([name, f"{report['boxes']:,}", *precisions, *at_threshold])
    kept = [number for number, name in enumerate(details["by_class"]) if name in shown]
    matrix = np.array(details["confusion"])[np.ix_([*kept, -1], [*kept, -1])]
    confusion = (_matrix if len(kept) <= _WIDEST_MATRIX else _confusions)(matrix, list(shown))
    return ["", *aligned(rows), *footnotes, "", *confusion]


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _matrix(matrix: np.ndarray, names: list[str]) -> list[str]:
    rows = [["true \\ predicted", *(name[:10] for name in names), _NOTHING]]
    rows += [
        [name, *(f"{n:,}" if n else "." for n in row)] for name, row in zip([*names, _NOTHING], matrix, strict=True)
    ]
    return ["Confusion matrix, at an IoU of 0.5:", *aligned(rows)]


def _confusions(matrix: np.ndarray, names: list[str]) -> list[str]:
    pairs = [(matrix[a, b], names[a], names[b]) for a, b in zip(*matrix[:-1, :-1].nonzero(), strict=True) if a != b]
    rows = [[f"{true} taken for {other}", f"{count:,}"] for count, true, other in sorted(pairs, reverse=True)]
    return aligned([["Most frequent confusions", "boxes"], *rows[:_LISTED_CONFUSIONS]]) if rows else []
