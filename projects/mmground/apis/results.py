"""From an answered sample to plain data and to its picture."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmground.formats.class_lists import class_caption
from mmground.formats.predictions import Predictions, to_line
from mmground.pictures import Finding, draw_panels, prediction_panel
from mmground.pictures.findings import extracted, grounded
from mmground.runtime.thresholds import Thresholds
from mmground.spans import given_phrases, phrase_text

_LONGEST_LIST = 200  # characters; under a longer class list stand only the classes that have a box


def prediction_line(sample: Any) -> dict[str, Any]:
    """A line of the predictions format, with every prediction."""
    given = sample.get("uses_given_phrases", False)
    return to_line(Predictions.from_instances(sample.img_id, sample.pred_instances, given), sample.text)


def _reaching(findings: list[Finding], text: str, thresholds: Thresholds) -> list[Finding]:
    return [found for found in findings if (found.score or 0) >= thresholds.of(phrase_text(text, found.spans))]


def _of_given_phrases(sample: Any, thresholds: Thresholds) -> list[list[Finding]]:
    return [_reaching(group, sample.text, thresholds) for group in grounded(sample, thresholds.least)]


def describe(sample: Any, thresholds: Thresholds) -> dict[str, Any]:
    """The predictions that reach the threshold, with the image, the text and the boxes of each given phrase."""
    line = prediction_line(sample)
    height, width = sample.ori_shape[:2]
    result = {"id": sample.img_id, "image": sample.get("img_path"), "width": width, "height": height}
    result.update(text=sample.text, threshold=thresholds.default, **line)
    if thresholds.named:
        result["class_thresholds"] = dict(thresholds.named)
    result["predictions"] = [
        item for item in line["predictions"] if item["score"] >= thresholds.of(item.get("phrase", ""))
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
            }
            for spans, group in zip(sample.tokens_positive, _of_given_phrases(sample, thresholds), strict=True)
        ]
    return result


def shown_findings(sample: Any, thresholds: Thresholds) -> list[Finding]:
    """The boxes of the given phrases, or else those of the phrases that the model found."""
    if given_phrases(sample) and not sample.get("class_prompts"):
        return [found for group in _of_given_phrases(sample, thresholds) for found in group]
    return _reaching(extracted(sample, thresholds.least), sample.text, thresholds)


def draw_answer(rgb: np.ndarray, sample: Any, thresholds: Thresholds) -> np.ndarray:
    """The picture of `shown_findings`."""
    findings = shown_findings(sample, thresholds)
    text = sample.text
    if sample.get("class_prompts") and len(text) > _LONGEST_LIST:
        names = [phrase_text(text, finding.spans) for finding in findings]
        text, phrases = class_caption(shown := list(dict.fromkeys(names)))
        findings = [replace(each, spans=phrases[shown.index(name)]) for each, name in zip(findings, names, strict=True)]
    scores = sample.pred_instances.scores.tolist()
    panel = prediction_panel(findings, scores, thresholds.least)
    return draw_panels(rgb, text, [panel])
