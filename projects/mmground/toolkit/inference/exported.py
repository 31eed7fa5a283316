"""The inferencer of an export, whose files docs/export.md describes. It imports no torch and no OpenMMLab package."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image
from tokenizers import Tokenizer

from mmground.decoding import Prompt, Reading, decode, split_prompts
from mmground.decoding.typography import read_plain_typography
from mmground.errors import NO_CANDIDATES, GroundingError, first_line
from mmground.toolkit.inference.base import Inferencer
from mmground.toolkit.inference.language import LanguageCheck
from mmground.toolkit.inference.requests import Request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.model_zoo.folders import ONNX_WEIGHTS, READER, read_export_settings
from mmground.utils.files import PathLike, file_digest
from mmground.utils.hardware import has_vnni, thread_limit
from mmground.utils.images import grid_size

_TEXTS_AT_ONCE = 128  # bounds the memory of a long class list, whose image is then encoded for each part
_DECODED = ("boxes", "scores", "in_phrase", "token_probabilities", "is_subject", "needs_pixels")


class ExportedInferencer(Inferencer):
    """Runs the folder of `mmground export` on ONNX Runtime, without PyTorch or the OpenMMLab packages.

    It is called as `GroundingInferencer` is, and gives the same results. It cannot take `examples` or
    `return_datasamples`, and `masks` need PyTorch.

    Args:
        trust: Let the export read files outside its folder.
        brief: Start sooner and run a little slower, for a process that has one photograph.

    Attributes:
        fallback: Loads the PyTorch model, which then runs any batch that needs a re-ranker that the export lacks.
    """

    fallback: Callable[[], Inferencer] | None = None

    def __init__(
        self, folder: PathLike, show_progress: bool = False, *, trust: bool = False, brief: bool = False
    ) -> None:
        self.folder, self.show_progress = Path(folder).expanduser(), show_progress
        if not trust:
            from mmground.toolkit.model_zoo.export_validation import validate_export  # onnx is slow to import

            validate_export(self.folder)
        self.settings = settings = read_export_settings(self.folder)
        self.score_threshold, self.classes = settings["score_threshold"], settings["classes"]
        self.class_thresholds, self.nms_thresholds = settings["class_thresholds"], settings["nms_thresholds"]
        self.tile, self.chooses_one = settings["tile"], settings["chooses_one"]
        self.input_side = max((settings["resize"] or {}).get("size", [self.input_side]))
        self._open(self.folder, brief)
        status = (self.folder / "model.onnx").stat()
        self.identity = ascii((settings, status.st_size, status.st_mtime_ns))

    def _open(self, folder: Path, brief: bool) -> None:
        options = onnxruntime.SessionOptions()
        options.enable_mem_pattern, options.log_severity_level = False, 4
        options.intra_op_num_threads = thread_limit()
        if brief:  # both would take longer than one photograph does
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            reader = Tokenizer.from_file(str(folder / READER)) if self.settings.get("has_reader") else self.tokenizer
            self.session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options, ["CPUExecutionProvider"])
        except Exception as error:  # neither library has a base class for its errors
            raise GroundingError(f"{folder}: cannot read the export: {first_line(error)}") from None
        if self.settings.get("needs_vnni") and not has_vnni():
            raise GroundingError(f"{folder}: it was quantised for a CPU with VNNI, which this lacks; export it here")
        self._check_words = LanguageCheck(reader, self.classes)
        self.tokenizer.encode_special_tokens = True  # a typed "[SEP]" is text
        if not self.settings["fixed_texts"]:
            read_plain_typography(self.tokenizer)
        self.outputs = [output.name for output in self.session.get_outputs() if output.name in _DECODED]
        if not {"boxes", "scores"} <= set(self.outputs):
            raise GroundingError(f"{folder}: the export has no `boxes` and `scores`; give its detector `named_outputs`")
        self.inputs = [each.name for each in (*self.session.get_inputs(), *self.session.get_overridable_initializers())]
        self.reading = Reading(
            finds_phrases="in_phrase" in self.outputs,
            splits_lists=bool(self.settings.get("split_lists")),
            class_score=self.settings.get("class_score"),
            class_template=self.settings.get("class_prefix", "") + "{}",
            max_class_tokens=self.settings.get("max_class_tokens"),
            max_boxes=self.settings.get("max_boxes"),
        )

    def key(self) -> str:
        """A hash of the export's files."""
        names = ("model.onnx", ONNX_WEIGHTS) if self.settings.get("weights_apart") else ("model.onnx",)
        return file_digest(*(self.folder / name for name in names), start=ascii(self.settings).encode())

    def forward(self, inputs: list[Request]) -> list[Result]:
        """Run a batch of requests through the ONNX graph, an image at a time."""
        self._check_words(inputs)
        if any("candidates" in request.metainfo for request in inputs):
            raise GroundingError(NO_CANDIDATES)
        by_photo = groupby(inputs, lambda request: request.photo)
        results = [result for photo, requests in by_photo for result in self._predict(photo.rgb, list(requests))]
        if self.fallback and any(result.metainfo["needs_pixels"] for result in results):
            return self.fallback().forward(inputs)
        return results

    def _predict(self, rgb: np.ndarray, requests: Sequence[Request]) -> Iterator[Result]:
        """The results of one image's requests. It stands for `GroundingDetector.predict`."""
        samples = [request.sample_fields() for request in requests]
        groups = [split_prompts(sample, self.reading, self._count, self.settings["max_tokens"]) for sample in samples]
        pixels, scale, shift = prepare(rgb, self.settings)
        outputs, offsets = self._run_graph(pixels, [prompt for prompts in groups for prompt in prompts])
        bounds = pairwise(accumulate(map(len, groups), initial=0))
        for request, sample, prompts, (start, stop) in zip(requests, samples, groups, bounds, strict=True):
            rows = {name: values[start:stop] for name, values in outputs.items()}
            found = decode(rows, offsets[start:stop], prompts, sample, self.reading)
            corners = (found.boxes.reshape(-1, 2, 2) * pixels.shape[:1:-1] - shift) / scale
            boxes = corners.clip(0, rgb.shape[1::-1]).reshape(-1, 4)
            metainfo = {"ori_shape": rgb.shape[:2], "needs_pixels": np.any(rows.get("needs_pixels"))}
            yield Result(request, replace(found, boxes=boxes), metainfo)

    def _count(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def _run_graph(self, pixels: np.ndarray, rows: Sequence[Prompt]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The outputs for some texts of one image, and the (B, T, 2) offsets of their tokens."""
        texts, offsets = self._fixed(rows) if self.settings["fixed_texts"] else self._tokens([row.text for row in rows])
        texts |= {"is_class": np.array([row.is_class for row in rows]), "image_index": np.zeros(len(rows), np.int64)}
        parts = []
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            inputs = {"pixels": pixels} | {name: value[start : start + _TEXTS_AT_ONCE] for name, value in texts.items()}
            parts.append(self.session.run(self.outputs, {name: inputs[name] for name in self.inputs}))
        return dict(zip(self.outputs, map(_joined, zip(*parts, strict=True)), strict=True)), offsets

    def _fixed(self, rows: Sequence[Prompt]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        texts = self.settings["fixed_texts"]
        places = {text: place for place, text in enumerate(texts)}
        if not all(row.is_class and row.text in places for row in rows):
            names = ", ".join(self.settings["classes"] or ())[:200]
            raise GroundingError(f"this export has no text encoder, and finds only its classes: {names}")
        index = np.array([places[row.text] for row in rows], np.int64)
        return {"text_index": index}, self._tokens(texts)[1][index]

    def _tokens(self, texts: Sequence[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        encodings, limit = self.tokenizer.encode_batch(list(texts)), self.settings["max_tokens"]
        pairs = list(zip(texts, encodings, strict=True))
        is_word = np.array([[bool(text[a:b].strip()) for a, b in each.offsets] for text, each in pairs])
        for (text, each), has_word in zip(pairs, is_word, strict=True):
            if sum(each.attention_mask) > limit or each.overflowing or not has_word.any():
                raise GroundingError(f"the text {text[:60]!r} is blank, or past the limit of {limit} tokens")
        ids, is_token = zip(*((each.ids, each.attention_mask) for each in encodings), strict=True)
        inputs = {"input_ids": np.array(ids, np.int64), "is_token": np.array(is_token, bool), "is_word": is_word}
        return inputs, np.array([each.offsets for each in encodings]) * is_word[..., None]


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Parts with fewer boxes than others get zeros."""
    most = max(part.shape[1] for part in parts)
    return np.concatenate([np.insert(part, [part.shape[1]] * (most - part.shape[1]), 0, 1) for part in parts])


def prepare(rgb: np.ndarray, settings: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (1, 3, H, W) input of the network, with the (x, y) scale and offset of the image in it."""
    how, size, offset = settings["resize"], np.array(rgb.shape[1::-1]), np.zeros(2, int)
    new: Any = size
    if how is not None:
        fitted = size * min(np.sort(how["size"]) / np.sort(size))
        new = {"stretch": how["size"], "fit": np.floor(fitted + 0.5), "letterbox": np.round(fitted)}.get(how["mode"])
        if new is None:
            new = grid_size(rgb.shape[1], rgb.shape[0], how["size"][0], how["min_short_side"], how["step"])
        new = np.maximum(1, new).astype(int)
        rgb = _resized(rgb, tuple(new.tolist()), how)
        if how["mode"] == "letterbox":
            left, top = offset = (np.array(how["size"]) - new) // 2
            canvas = np.full((*how["size"], 3), how["fill"], np.uint8)
            canvas[top : top + new[1], left : left + new[0]] = rgb
            rgb = canvas
    pixels: np.ndarray = (rgb if settings["channel_order"] == "rgb" else rgb[..., ::-1]).astype(np.float32)
    pixels = (pixels - np.array(settings["mean"], np.float32)) / np.array(settings["std"], np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None]), new / size, offset


def _resized(rgb: np.ndarray, size: Any, how: dict[str, Any]) -> np.ndarray:
    name = how["interpolation"].upper()
    if how["backend"] == "pillow":
        return np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling[name]))
    import cv2  # slow to import, and the bundled models do without

    mode = {"BILINEAR": "LINEAR", "BICUBIC": "CUBIC", "LANCZOS": "LANCZOS4"}.get(name, name)
    return cv2.resize(rgb, size, interpolation=getattr(cv2, f"INTER_{mode}"))
