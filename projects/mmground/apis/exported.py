"""The inferencer of an export. It imports neither torch nor the OpenMMLab packages."""

import hashlib
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from mmground.apis.base import Inferencer
from mmground.bundled.exports import vet_export
from mmground.bundled.folders import ONNX_WEIGHTS
from mmground.errors import GroundingError
from mmground.formats.limits import LEAST_CLASS_SCORE, MAX_PREDICTIONS
from mmground.formats.records import PathLike
from mmground.runtime.exported import ExportedNetwork, Row
from mmground.runtime.language import LanguageCheck
from mmground.runtime.queries import Query
from mmground.spans import Span, list_items, masks_to_spans, phrase_text, shift_spans


class Fields(dict[str, Any]):
    """Stands for a `DetDataSample` and for its `pred_instances`, with arrays for tensors."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def set_field(self, value: Any, name: str, field_type: str = "") -> None:
        self[name] = value


class ExportedInferencer(Inferencer):
    """Called as `GroundingInferencer` is, apart from `return_datasamples`, and with the same results."""

    def __init__(self, folder: PathLike, show_progress: bool = False, *, trust: bool = False) -> None:
        self.folder, self.show_progress = Path(folder).expanduser(), show_progress
        if not trust:
            vet_export(self.folder)
        self.network = ExportedNetwork(self.folder)
        self.settings = self.network.settings
        self.score_threshold, self.classes = self.settings["score_threshold"], self.settings.get("classes")
        self._check_words = LanguageCheck(self.network.reader, self.classes)
        status = (self.folder / "model.onnx").stat()
        self._identity = ascii((self.settings, status.st_size, status.st_mtime_ns))

    def key(self) -> str:
        """A hash of the export's files."""
        digest = hashlib.sha256(ascii(self.settings).encode())
        for name in ("model.onnx", *[ONNX_WEIGHTS] * self.settings.get("weights_apart", False)):
            with (self.folder / name).open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def forward(self, inputs: list[Query]) -> list[Fields]:
        self._check_words(inputs)
        samples = []
        for photo, group in groupby(inputs, lambda query: query.photo):
            asked = [(query, self._parts(query)) for query in group]
            rows = iter(self.network(photo.rgb, [text for _, parts in asked for text, _ in parts]))
            for query, parts in asked:
                sample = Fields(query.metainfo, text=query.text, tokens_positive=query.phrases, img_path=photo.path)
                own = [(next(rows), spans) for _, spans in parts]
                sample["uses_given_phrases"] = bool(query.phrases) and ("class_prompts" in sample or not self._extracts)
                found = _of_classes(own) if "class_prompts" in sample else _of_text(query, own)
                samples.append(Fields(sample, ori_shape=photo.rgb.shape[:2], pred_instances=found))
        return samples

    @property
    def _extracts(self) -> bool:
        return "in_phrase" in self.network.outputs

    def _parts(self, query: Query) -> list[tuple[str, Any]]:
        """The texts that the network is asked, each with the spans of the query that it stands for."""
        if prompts := query.metainfo.get("class_prompts"):
            if limit := self.settings.get("max_class_tokens"):
                for prompt in prompts:
                    if (count := len(self.network.tokenizer.encode(prompt)) - 2) > limit:
                        raise GroundingError(f"the class {prompt!r} has {count} tokens, past the limit of {limit}")
            texts = [self.settings.get("class_prefix", "") + prompt for prompt in prompts]
            return list(zip(texts, query.phrases, strict=True))
        items: list[Span] = list_items(query.text) if self.settings.get("split_lists") else []
        parts: Any = query.phrases if query.phrases and not self._extracts else [[item] for item in items]
        return [(phrase_text(query.text, spans), spans) for spans in parts] or [(query.text, [(0, len(query.text))])]


def _best_first(
    boxes: np.ndarray, scores: np.ndarray, spans: list[Any], kept: np.ndarray, **more: np.ndarray
) -> Fields:
    kept = kept[np.argsort(-scores[kept], kind="stable")][:MAX_PREDICTIONS]
    arrays = {name: values[kept] for name, values in {"bboxes": boxes, "scores": scores, **more}.items()}
    return Fields(arrays, spans=[spans[row] for row in kept])


def _of_classes(rows: list[tuple[Row, Any]]) -> Fields:
    boxes, scores = np.concatenate([row.boxes for row, _ in rows]), np.stack([row.scores for row, _ in rows])
    is_kept = (scores >= LEAST_CLASS_SCORE) | (np.arange(scores.shape[1]) == scores.argmax(1)[:, None])
    return _best_first(
        boxes, scores.ravel(), [spans for row, spans in rows for _ in row.scores], np.flatnonzero(is_kept)
    )


def _of_text(query: Query, rows: list[tuple[Row, Any]]) -> Fields:
    spans, shares = [], []
    for number, (row, own) in enumerate(rows):
        if row.in_phrase is None or row.token_probabilities is None:  # the whole text is the phrase
            spans += [own] * len(row.scores)
            shares.append(row.scores[:, None] * (np.arange(len(query.phrases)) == number))
            continue
        ((start, end),) = own
        spans += [
            shift_spans(each, start) for each in masks_to_spans(row.in_phrase, row.offsets, query.text[start:end])
        ]
        first, last = (row.offsets + start).T
        masks = [np.any([(first < b) & (last > a) & (last > first) for a, b in phrase], 0) for phrase in query.phrases]
        shares.append((row.token_probabilities[:, None] * np.reshape(masks, (-1, len(first)))).max(-1))
    boxes, scores = (np.concatenate([getattr(row, name) for row, _ in rows]) for name in ("boxes", "scores"))
    more = {"phrase_scores": np.concatenate(shares)} if query.phrases else {}
    return _best_first(boxes, scores, spans, np.arange(len(scores)), **more)
