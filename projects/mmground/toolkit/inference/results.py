"""From an answered sample to plain data and to its picture."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmground.formats.class_lists import class_caption
from mmground.formats.predictions import Predictions, to_array, to_line
from mmground.spans import given_phrases, phrase_text
from mmground.toolkit.inference.thresholds import Thresholds
from mmground.visualization.detections import extracted, grounded, predicted_spans
from mmground.visualization.panels import Finding, Panel, draw_panels, prediction_panel

_LONGEST_LIST = 200  # characters; under a longer class list stand only the classes that have a box


def prediction_line(sample: Any, least: float = -np.inf) -> dict[str, Any]:
    """A line of the predictions format, with every prediction from the `least` score up."""
    given = sample.get("uses_given_phrases", False)
    return to_line(Predictions.from_instances(sample.img_id, sample.pred_instances, given), sample.text, least)


def _reaching(findings: list[Finding], text: str, thresholds: Thresholds) -> list[Finding]:
    """A thing that is followed stays, even once the words fit it less."""
    return [
        found
        for found in findings
        if found.track_id or (found.score or 0) >= thresholds.of(phrase_text(text, found.spans))
    ]


def _of_given_phrases(sample: Any, thresholds: Thresholds) -> list[list[Finding]]:
    return [_reaching(group, sample.text, thresholds) for group in grounded(sample, thresholds.least)]


def describe(sample: Any, thresholds: Thresholds) -> dict[str, Any]:
    """The predictions that reach the threshold, with the image, the text and the boxes of each given phrase."""
    line = prediction_line(sample, -np.inf if "track_ids" in sample.pred_instances else thresholds.least)
    height, width = sample.ori_shape[:2]
    result = {"id": sample.img_id, "image": sample.get("img_path"), "width": width, "height": height}
    when = {name: sample.get(name) for name in ("frame", "time") if sample.get(name) is not None}
    result.update(when, text=sample.text, threshold=thresholds.default, **line)
    if thresholds.named:
        result["class_thresholds"] = dict(thresholds.named)
    if sample.get("tile"):
        result["tile"] = sample.tile
    result["predictions"] = [
        item | when
        for item in line["predictions"]
        if "track_id" in item or item["score"] >= thresholds.of(item.get("phrase", ""))
    ]
    if sample.get("class_prompts"):
        result["classes"] = [phrase_text(sample.text, spans) for spans in sample.tokens_positive]
        result["predictions"] = [{**item, "label": item["phrase"]} for item in result["predictions"]]
    elif given_phrases(sample):
        result["phrases"] = [
            {
                "phrase": phrase_text(sample.text, spans),
                "spans": [list(span) for span in spans],
                "boxes": [found.box for found in group],
                "scores": [found.score for found in group],
                **({"masks": [found.mask for found in group]} if "masks" in sample.pred_instances else {}),
                **({"track_ids": [found.track_id for found in group]} if "track_ids" in sample.pred_instances else {}),
            }
            for spans, group in zip(sample.tokens_positive, _of_given_phrases(sample, thresholds), strict=True)
        ]
    return result


def shown_rows(sample: Any, thresholds: Thresholds) -> np.ndarray:
    """The predictions that `describe` may hold."""
    instances = sample.pred_instances
    scores, least = to_array(instances.scores), np.array(thresholds.default)
    if thresholds.named:  # a detector of one's own may give boxes and scores alone
        least = np.array([thresholds.of(phrase_text(sample.text, spans)) for spans in predicted_spans(sample)])
    return np.flatnonzero((scores >= least) | ("track_ids" in instances))


def masked_rows(sample: Any, thresholds: Thresholds) -> np.ndarray:
    """`shown_rows`, and those that are shown for a given phrase whatever their own score."""
    rows = shown_rows(sample, thresholds)
    if not given_phrases(sample) or sample.get("class_prompts"):
        return rows
    shown = [found.box for found in shown_findings(sample, thresholds)]
    return np.union1d(rows, np.flatnonzero([box in shown for box in sample.pred_instances.bboxes.tolist()]))


def shown_findings(sample: Any, thresholds: Thresholds) -> list[Finding]:
    """The boxes of the given phrases, or else those of the phrases that the model found."""
    if given_phrases(sample) and not sample.get("class_prompts"):
        return [found for group in _of_given_phrases(sample, thresholds) for found in group]
    return _reaching(extracted(sample, thresholds.least), sample.text, thresholds)


def draw_answer(rgb: np.ndarray, sample: Any, thresholds: Thresholds) -> np.ndarray:
    """The picture of `shown_findings`."""
    findings = shown_findings(sample, thresholds)
    text = sample.text
    is_frame, is_list = sample.get("frame") is not None, bool(sample.get("class_prompts"))
    if is_frame and not (is_list and len(text) > _LONGEST_LIST):  # the layout and the colours stay from frame to frame
        return draw_panels(rgb, text, [Panel([*findings, *map(Finding, given_phrases(sample))])])
    if is_list and len(text) > _LONGEST_LIST:
        names = [phrase_text(text, finding.spans) for finding in findings]
        text, phrases = class_caption(shown := list(dict.fromkeys(names)))
        findings = [replace(each, spans=phrases[shown.index(name)]) for each, name in zip(findings, names, strict=True)]
    scores = sample.pred_instances.scores.tolist()
    panel = Panel(findings) if is_frame else prediction_panel(findings, scores, thresholds.least)
    return draw_panels(rgb, text, [panel])
