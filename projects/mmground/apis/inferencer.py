"""The Python entry for inference."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.infer import BaseInferencer
from tqdm import tqdm

from mmground.apis.loading import PathLike, load_model
from mmground.apis.results import describe, draw_answer
from mmground.bundled.catalog import DEFAULT_MODEL
from mmground.errors import GroundingError, is_out_of_memory, warn
from mmground.formats.class_lists import Classes
from mmground.models import GroundingDetector, Stages
from mmground.models.weights import weights_digest
from mmground.pictures import DEFAULT_THRESHOLD, draw_rounds, picture_name, save_picture
from mmground.runtime.answering import MEMO_BYTES, Answerer
from mmground.runtime.fast import build_stages
from mmground.runtime.folding import shallow_copy
from mmground.runtime.preprocessing import ImagePreprocessor, image_transforms
from mmground.runtime.queries import Query, check_threshold, make_queries
from mmground.visualization.findings import rounds_of

CACHE_BYTES = MEMO_BYTES


class GroundingInferencer(BaseInferencer):
    """Find the phrases of a text in an image, or ground the phrases that are given.

    >>> inferencer = GroundingInferencer("dq-detr-tiny")
    >>> result = inferencer("dogs.jpg", "two dogs chase a ball", out_dir="outputs")
    >>> result["predictions"][0]["predictions"][0]  # the best box, its score, spans and phrase

    An image is decoded and encoded once for all of its texts, and a repeated text once, also from call to call.
    One thread at a time may use an inferencer, and its model must not be changed.

    Args:
        model, weights, device, cfg_options: As in `mmground.apis.loading.load_model`.
        fast: Take the fastest path for this hardware, which may lower the precision.
        rounds: Keep ReSC's word weights and heat maps, and draw them with each picture.
        cache_bytes: The limit of each of the two caches, of image features and of text features.
        show_progress: Show a progress bar.
    """

    def __init__(
        self,
        model: PathLike | Config = DEFAULT_MODEL,
        weights: PathLike | None = None,
        device: str | torch.device | None = None,
        *,
        fast: bool = False,
        rounds: bool = False,
        cfg_options: Mapping[str, Any] | None = None,
        cache_bytes: int = CACHE_BYTES,
        show_progress: bool = False,
    ) -> None:
        # The base class's constructor is left out: it unpickles the checkpoint, and makes do with random weights.
        self._set_up(*load_model(model, weights, device, cfg_options), fast, rounds, cache_bytes, show_progress)

    @classmethod
    def from_model(
        cls,
        model: torch.nn.Module,
        cfg: Config,
        *,
        fast: bool = False,
        rounds: bool = False,
        cache_bytes: int = CACHE_BYTES,
        show_progress: bool = False,
    ) -> "GroundingInferencer":
        """Wrap a model that is built already, with whatever weights it has. It is put in evaluation mode."""
        inferencer = cls.__new__(cls)
        inferencer._set_up(model.eval(), cfg, fast, rounds, cache_bytes, show_progress)
        return inferencer

    def _set_up(self, model: Any, cfg: Config, fast: bool, rounds: bool, cache_bytes: int, show_progress: bool) -> None:
        self.model, self.cfg, self.scope = model, cfg, cfg.get("default_scope") or "mmdet"
        self.fast, self.rounds, self.show_progress = fast, rounds, show_progress
        self.score_threshold: float = cfg.get("score_threshold", DEFAULT_THRESHOLD)
        self.classes: dict[str, str] | None = cfg.get("class_prompts")
        self.pipeline = self._init_pipeline(cfg)
        self.stages: Stages | None = None
        self._is_unknown = lru_cache(maxsize=8192)(lambda text: model.tokenizer.is_unknown(text))
        if isinstance(model, GroundingDetector):
            if rounds:
                model = shallow_copy(model)  # the caller's own stays as it is
                model.test_cfg = {**model.test_cfg, "with_rounds": True}
            self.stages = build_stages(model, fast)
        elif fast:
            raise GroundingError(f"the fast path needs a `GroundingDetector`, and {type(model).__name__} is none")
        self._answerer = Answerer(model, self.pipeline, self.stages, cache_bytes)

    def _init_pipeline(self, cfg: Config) -> ImagePreprocessor:
        return ImagePreprocessor(cfg, self.model)

    def __call__(
        self,
        inputs: Any,
        texts: Any = None,
        phrases: Any = None,
        *,
        classes: Classes | None = None,
        threshold: float | None = None,
        batch_size: int = 8,
        channel_order: str = "rgb",
        out_dir: PathLike | None = None,
        return_vis: bool = False,
        return_datasamples: bool = False,
    ) -> dict[str, list[Any]]:
        """Answer each (image, text) pair.

        Args:
            inputs: A path, a numpy array or a PIL image; a list of them; or a folder.
            texts: One text for all images; several for one image; or a text or a list of texts for each image.
            phrases: The phrases to ground, for all texts, or a list of them for each. A phrase is its words, a list
                of (start, end) characters, or `dict(text=..., occurrence=2)`.
            classes: In place of texts: names, a mapping from names to prompts, or a file of names. Each is asked by
                itself. A model folder's own classes are the default.
            threshold: Leave out the boxes that score lower. Without one, the results hold every box, and pictures
                use the config's `score_threshold`.
            batch_size: How many pairs run together. It changes no result.
            channel_order: Of arrays: "rgb", or "bgr" for those of OpenCV and mmcv.
            out_dir: Write a picture for each pair there.
            return_vis: Return the pictures as RGB arrays.
            return_datasamples: Return mmdet's `DetDataSample`s in place of plain data.

        Returns:
            Lists with an item for each pair, image by image. `predictions` holds objects of the predictions format.
            `visualization` holds the pictures and `files` their paths, when asked for; with `rounds`, so do
            `rounds_visualization` and `rounds_files`.
        """
        check_threshold(threshold)
        results: dict[str, list[Any]] = {"predictions": [], "visualization": [], "files": []}
        if self.rounds:
            results.update(rounds_visualization=[], rounds_files=[])
        classes = self.classes if texts is None and classes is None else classes
        answers = self.stream(make_queries(inputs, texts, phrases, channel_order, classes), batch_size)
        for query, sample in tqdm(answers, unit=" texts", disable=not self.show_progress):
            if return_vis or out_dir is not None:
                for kind, picture in self.visualize(query, sample, threshold).items():
                    prefix = "" if kind == "answer" else f"{kind}_"
                    if return_vis:
                        results[f"{prefix}visualization"].append(picture)
                    if out_dir is not None:
                        results[f"{prefix}files"].append(str(self.save(picture, out_dir, query, kind)))
            results["predictions"].append(self.postprocess(sample, threshold, return_datasamples))
        return results

    def stream(
        self,
        queries: Iterable[Query],
        batch_size: int = 8,
        on_bad: Callable[[Query, GroundingError], None] | None = None,
    ) -> Iterator[tuple[Query, DetDataSample]]:
        """Each query with its answer, in order, holding one batch at a time. Keep an image's queries together.

        An answer's `img_id` is its position, unless the query's `metainfo` gives one. With `on_bad`, a query that
        cannot be answered is handed to it with the error, and the others go on.
        """
        position = 0
        for batch in self.preprocess(queries, batch_size):
            for query, sample in self._answers(batch, on_bad):
                if sample is not None:
                    sample.set_field(query.metainfo.get("img_id", position), "img_id", field_type="metainfo")
                    yield query, sample
                position += 1

    def _answers(self, batch: list[Query], on_bad: Any) -> Iterator[tuple[Query, Any]]:
        try:
            samples: list[Any] = self.forward(batch)
        except GroundingError as error:
            if on_bad is None:
                raise
            if len(batch) > 1:
                yield from (pair for query in batch for pair in self._answers([query], on_bad))
                return
            on_bad(batch[0], error)
            samples = [None]
        yield from zip(batch, samples, strict=True)

    def preprocess(self, inputs: Iterable[Query], batch_size: int = 8) -> Iterator[list[Query]]:
        """Batches of queries. Their images are read later, and only where the cache lacks them."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise GroundingError(f"the batch size must be a whole number from 1, not {batch_size!r}")
        remaining = iter(inputs)
        while batch := list(islice(remaining, batch_size)):
            yield batch

    def forward(self, inputs: list[Query]) -> list[DetDataSample]:
        """A sample with `pred_instances` for each query of a batch."""
        if self.stages is not None:
            asked = dict.fromkeys(
                text for query in inputs for text in query.metainfo.get("class_prompts", [query.text])
            )
            for text in filter(self._is_unknown, asked):
                warn(f"the model knows next to none of the words in {text[:60]!r}, so its boxes mean nothing")
        try:
            return self._answerer(inputs)
        except Exception as error:  # each library has a kind of its own for this
            if not is_out_of_memory(error):
                raise
            raise GroundingError(f"{inputs[0].photo.name}: out of memory; try a smaller image or batch") from None

    def visualize(self, query: Query, sample: DetDataSample, threshold: float | None = None) -> dict[str, np.ndarray]:
        """RGB pictures by their kind: `answer`, and `rounds` where the inferencer keeps them."""
        pictures = {"answer": draw_answer(query.photo.rgb, sample, threshold, self.score_threshold)}
        if self.rounds:
            pictures["rounds"] = draw_rounds(query.photo.rgb, rounds_of(sample))
        return pictures

    def postprocess(
        self, sample: DetDataSample, threshold: float | None = None, return_datasample: bool = False
    ) -> dict[str, Any] | DetDataSample:
        """An answer as plain data, or the sample, without the boxes under a threshold."""
        if not return_datasample:
            return describe(sample, threshold, self.score_threshold)
        if threshold is not None:
            sample.pred_instances = sample.pred_instances[sample.pred_instances.scores.double() >= threshold]
        return sample

    def save(self, picture: np.ndarray, folder: PathLike, query: Query, kind: str = "answer") -> Path:
        """Write a picture under a name that no other image, question or model gets."""
        label = Path(query.photo.path).stem if query.photo.path else "image"
        question = [[list(span) for span in spans] for spans in query.phrases], query.metainfo.get("class_prompts")
        suffix = ".jpg" if kind == "answer" else f".{kind}.jpg"
        name = picture_name(label, query.text, query.photo.key, question, self._identity, suffix=suffix)
        return save_picture(picture, Path(folder, name))

    def key(self) -> str:
        """A hash of the weights, of the configs of the model and its preprocessing, and of `fast`."""
        return weights_digest(self.model, ascii((self.cfg.model, image_transforms(self.cfg), self.fast)))

    @cached_property
    def _identity(self) -> str:
        """Tells models apart by their settings and a few values of each weight, which takes no time."""
        values = [tensor.flatten()[:4].tolist() for tensor in self.model.state_dict().values()]
        return ascii((self.cfg.get("model"), image_transforms(self.cfg), values))

    def clear_caches(self) -> None:
        """Forget every image and text."""
        self._answerer.clear()
