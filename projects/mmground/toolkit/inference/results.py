"""A request with its predictions, and what users get of that: plain data and pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmground.errors import GroundingError
from mmground.formats.class_lists import class_caption
from mmground.formats.predictions import Predictions, to_line
from mmground.spans import phrase_iou, word_indices, words
from mmground.toolkit.inference.requests import Request
from mmground.toolkit.inference.thresholds import Thresholds
from mmground.visualization.panels import Panel, draw_panels, prediction_panel
from mmground.visualization.rounds import draw_rounds, rounds_of

_LONGEST_LIST = 200  # characters; under a longer class list stand only the classes that have a box


@dataclass(frozen=True)
class Result:
    """A request with its predictions. Each post-processing step takes one and returns a new one.

    Attributes:
        predictions: With spans, best first, in the pixels of the image.
        metainfo: The image's `ori_shape`, and whatever else the model's sample held.
        thresholds: Those of the request's classes or phrases. `thresholded` applies them.
        tile: The side of the tiles that were run, or 0.
        of_phrases: The boxes of each given phrase, once it is `thresholded`.
        unfiltered: The predictions before any were left out.
        left_out: By name, why a box that reached its threshold may be missing.
    """

    request: Request
    predictions: Predictions
    metainfo: Mapping[str, Any]
    thresholds: Thresholds = field(default_factory=lambda: Thresholds(0))
    tile: int = 0
    of_phrases: Sequence[Predictions] = ()
    unfiltered: Predictions | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int]:
        """The image's width and height."""
        return self.metainfo["ori_shape"][1], self.metainfo["ori_shape"][0]

    @property
    def shown(self) -> Predictions:
        """The boxes of the given phrases, or else all predictions."""
        return Predictions.joined(*self.of_phrases) if self.of_phrases else self.predictions

    def keeping(self, predictions: Predictions) -> "Result":
        """The result with only some of its predictions."""
        return replace(self, predictions=predictions, unfiltered=self.unfiltered or self.predictions)

    def best_scores(self) -> dict[str, float]:
        """The best score of each phrase or class that had a box, before any were left out."""
        every = self.unfiltered or self.predictions
        pairs = sorted(zip(every.scores.tolist(), every.phrases(self.request.text), strict=True))
        return {phrase: score for score, phrase in pairs}

    def box_thresholds(self) -> np.ndarray:
        """(N,): the threshold of each prediction."""
        if not self.thresholds.named:
            return np.full(len(self.predictions.scores), self.thresholds.default)
        return np.array(list(map(self.thresholds.of, self.predictions.phrases(self.request.text))))

    def thresholded(self) -> "Result":
        """The result without the boxes under their thresholds, and with the boxes of each given phrase."""
        labels = () if self.request.class_prompts else range(len(self.request.phrases))
        kept = self.keeping(_unless_tracked(self.predictions, self.box_thresholds()))
        return replace(kept, of_phrases=list(map(self._of_phrase, labels)))

    def _of_phrase(self, label: int) -> Predictions:
        """The box that Recall@1 takes for a given phrase, then the others whose phrase IoU with it is at least 0.5.

        The model may have given the first box to other words. It then gets its score for this phrase, and not its own.
        """
        text, phrase, every = self.request.text, self.request.phrases[label], replace(self.predictions, extras={})
        threshold = self.thresholds.of(self.request.names[label])
        found = _unless_tracked(every, threshold)
        found = found.take([phrase_iou(text, spans, phrase) >= 0.5 for spans in found.spans or ()])
        if every.phrase_scores is not None and every.spans:
            row, units = int(every.phrase_scores[:, label].argmax()), words(text)
            best, spans = every.take([row]), every.spans[row]
            if phrase_iou(text, spans, phrase) >= 0.5 or word_indices(units, spans) < word_indices(units, phrase):
                best = _unless_tracked(best, threshold)
            else:
                best = replace(best, scores=every.phrase_scores[[row], label]).reaching(threshold)
            found = best.joined(found.take([box not in best.boxes.tolist() for box in found.boxes.tolist()]))
        return replace(found, spans=[phrase] * len(found.scores))

    def to_dict(self) -> dict[str, Any]:
        """The line of the predictions format that users get, with the image, the text and the thresholds."""
        request, (width, height) = self.request, self.size
        when = {name: request.metainfo[name] for name in ("frame", "time") if name in request.metainfo}
        line: dict[str, Any] = {"id": self.predictions.id, "image": request.image_path, "width": width}
        line.update(height=height, **when)
        line.update(text=request.text, threshold=self.thresholds.default, **to_line(self.predictions, request.text))
        for item in line["predictions"]:
            item.update(when, **({"label": item["phrase"]} if request.class_prompts else {}))
        optional = {
            "class_thresholds": dict(self.thresholds.named),
            "tile": self.tile,
            "classes": request.class_prompts and request.names,
            "phrases": list(map(_phrase_entry, request.names, request.phrases, self.of_phrases)),
        }
        return line | {name: value for name, value in optional.items() if value}

    def draw(self, steady: bool = False) -> np.ndarray:
        """The RGB picture of the `shown` boxes, with the text under it.

        With `steady`, and in a video, every given phrase is marked, so that its colour is the same in all pictures.
        """
        request, shown, text = self.request, self.shown, self.request.text
        steady, phrases = steady or "frame" in request.metainfo, request.phrases
        if request.class_prompts and len(text) > _LONGEST_LIST:
            names = shown.phrases(text)
            text, phrases = class_caption(listed := list(dict.fromkeys(names)))
            shown = replace(shown, spans=[phrases[listed.index(name)] for name in names])
        every, least = self.unfiltered or shown, self.thresholds.least
        panel = Panel(shown, phrases=phrases) if steady else prediction_panel(shown, every, least)
        return draw_panels(request.photo.rgb, text, [panel])

    def draw_rounds(self) -> np.ndarray:
        """The RGB picture of ReSC's word weights and heat maps."""
        if self.tile:
            raise GroundingError("rounds are drawn for the whole image, so they take no tiles")
        is_tracked = self.predictions.track_ids is not None and self.predictions.spans
        found = self.predictions if is_tracked else self.unfiltered or self.predictions
        return draw_rounds(self.request.photo.rgb, rounds_of(found, self.request.text, self.metainfo))


def _unless_tracked(predictions: Predictions, threshold: float | np.ndarray) -> Predictions:
    """The predictions that reach the threshold. A tracked object stays, even once the words fit it less."""
    return predictions if predictions.track_ids is not None else predictions.reaching(threshold)


def _phrase_entry(name: str, spans: Any, found: Predictions) -> dict[str, Any]:
    entry = {"phrase": name, "spans": list(map(list, spans)), "boxes": found.boxes.tolist()}
    entry["scores"] = found.scores.tolist()
    if found.masks is not None:
        entry["masks"] = list(found.masks)
    if found.track_ids is not None:
        entry["track_ids"] = list(map(int, found.track_ids))
    return entry
