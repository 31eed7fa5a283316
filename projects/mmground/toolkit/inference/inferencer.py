"""The Python entry for inference."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.infer import BaseInferencer

from mmground.engine.conv_bn_fusion import shallow_copy
from mmground.engine.inference_cache import CACHE_BYTES, Predictor, PreparedImage, takes_stages
from mmground.errors import NO_CANDIDATES, GroundingError, ImageError, is_out_of_memory
from mmground.formats.class_data import Examples, read_examples
from mmground.formats.class_lists import default_prompt, with_known_prompts
from mmground.formats.limits import DEFAULT_THRESHOLD
from mmground.formats.predictions import Predictions
from mmground.models import GroundingDetector
from mmground.models.samples import make_sample, to_instances
from mmground.models.weights import weights_digest
from mmground.runtime.fast import build_stages
from mmground.toolkit.finetune.few_shot import learn_examples
from mmground.toolkit.inference.base import Inferencer
from mmground.toolkit.inference.language import LanguageCheck
from mmground.toolkit.inference.preprocessing import ImagePreprocessor, set_input_size
from mmground.toolkit.inference.requests import Request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.model_zoo.folders import PARTS
from mmground.toolkit.model_zoo.loading import load_model
from mmground.toolkit.model_zoo.packing import write_model_folder
from mmground.toolkit.outputs import Output
from mmground.utils.catalog import DEFAULT_MODEL
from mmground.utils.configs import image_transforms
from mmground.utils.files import PathLike
from mmground.utils.images import image_digest
from mmground.utils.threads import side_by_side

# Other fields become `extras`. Dense masks do not: those of tiles differ in size, and could not be joined.
_DECODED = ("bboxes", "scores", "labels", "spans", "phrase_scores", "label_names", "masks", "is_subject")


class GroundingInferencer(Inferencer, BaseInferencer):
    """Find the phrases of a text in an image, or ground the phrases that are given.

    ```python
    inferencer = GroundingInferencer()
    result = inferencer("dogs.jpg", "two dogs chase a ball", out_dir="outputs")
    result["predictions"][0]["predictions"][0]  # the best box, its score, spans and phrase
    ```

    An image is decoded and encoded once for all of its texts, and a repeated text once, also from call to call.
    One thread at a time may use an inferencer, and its model must not be changed.

    Args:
        model, weights, device, cfg_options, trust: As in `mmground.toolkit.model_zoo.loading.load_model`.
        examples: A few labelled images in any supported format, or `read_examples` of them. The model learns to find
            what they mark, and their classes become its own. Objects that they leave unmarked do no harm.
        prompts: Other words than their names for some of those classes.
        fast: Take the fastest path for this hardware, which may lower the precision.
        size: Scale each image's long side to this, in place of the model's own. Smaller is faster, and finds less.
        rounds: Keep ReSC's word weights and heat maps, and draw them with each picture.
        cache_bytes: The limit of each of the two caches, of image features and of text features.
        show_progress: Show a progress bar.
    """

    _last_examples: "tuple[Any, GroundingInferencer] | None" = None

    def __init__(
        self,
        model: PathLike | Config = DEFAULT_MODEL,
        weights: PathLike | None = None,
        device: str | torch.device | None = None,
        *,
        examples: PathLike | Examples | None = None,
        prompts: Mapping[str, str] | None = None,
        fast: bool = False,
        size: int | None = None,
        rounds: bool = False,
        cfg_options: Mapping[str, Any] | None = None,
        trust: bool = False,
        cache_bytes: int = CACHE_BYTES,
        show_progress: bool = False,
    ) -> None:
        # The base class's constructor is left out: it unpickles the checkpoint, and makes do with random weights.
        given = None if examples is None else _read(examples)  # bad data shows before the model is loaded
        network, cfg = load_model(model, weights, device, cfg_options, trust)
        set_input_size(cfg, size)
        if given is not None:
            network, cfg = learn_examples(network, cfg, given, prompts)
        self._set_up(network, cfg, fast, rounds, cache_bytes, show_progress)
        if given is not None:
            self._set_default_classes(given.classes)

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

    def like(self, examples: PathLike | Examples, prompts: Mapping[str, str] | None = None) -> "GroundingInferencer":
        """An inferencer that has also learned these examples. It shares this one's weights, and changes none."""
        options = {"fast": self.fast, "rounds": self.rounds, "show_progress": self.show_progress}
        model, cfg = learn_examples(self.model, self.cfg, given := _read(examples), prompts)
        fitted = self.from_model(model, cfg, cache_bytes=self._cache_bytes, **options)
        fitted._set_default_classes(given.classes)
        return fitted

    def _set_default_classes(self, names: Iterable[str]) -> None:
        self.classes = with_known_prompts({name: default_prompt(name) for name in names}, self.known_classes)

    @property
    def known_classes(self) -> Mapping[str, str]:
        return self.cfg.get("class_prompts") or {}

    def _with_examples(self, examples: Any) -> "GroundingInferencer":
        given = _read(examples)
        key = given, [image_digest(record["img_path"]) for record in given.records]
        if self._last_examples is None or self._last_examples[0] != key:
            self._last_examples = copy.deepcopy(key), self.like(given)
        return self._last_examples[1]

    def save_model(self, folder: PathLike | Output, overwrite: bool = False) -> None:
        """Write the model, with what it has learned from examples, as a model folder."""
        output = folder if isinstance(folder, Output) else Output(Path(folder), "examples", overwrite, parts=PARTS)
        card = "# A model that has learned from examples\n\nScore it with `mmground eval DATA --model`.\n"
        with output.replacing() as stage:
            write_model_folder(stage, self.model, self.cfg, {}, card)

    def _set_up(self, model: Any, cfg: Config, fast: bool, rounds: bool, cache_bytes: int, show_progress: bool) -> None:
        self.model, self.cfg, self.scope = model, cfg, cfg.get("default_scope") or "mmdet"
        self.fast, self.rounds, self.show_progress = fast, rounds, show_progress
        self.score_threshold: float = cfg.get("score_threshold", DEFAULT_THRESHOLD)
        self.classes: dict[str, str] | None = cfg.get("class_prompts")
        self.class_thresholds = dict(cfg.get("class_thresholds") or {})
        self.nms_thresholds = dict(cfg.get("nms_thresholds") or {})
        self.tile, self.chooses_one = cfg.get("tile", 0), getattr(model, "chooses_one", False)
        self._cache_bytes = cache_bytes
        self.pipeline = self._init_pipeline(cfg)
        if fast and not takes_stages(model):
            raise GroundingError(
                f"the fast path needs a `GroundingDetector` with the usual `predict`; {type(model).__name__} is none"
            )
        if isinstance(model, GroundingDetector):
            if rounds:
                model = shallow_copy(model)  # the caller's model stays as it is
                model.keep_rounds()
            self._check_words = LanguageCheck(model.tokenizer.reader or model.tokenizer.backend, self.known_classes)
        self.stages = build_stages(model, fast) if takes_stages(model) else None
        self._predictor = Predictor(model, self.stages, cache_bytes)

    def _init_pipeline(self, cfg: Config) -> ImagePreprocessor:
        try:
            return ImagePreprocessor(cfg, self.model)
        except (AssertionError, AttributeError, LookupError, TypeError) as error:
            raise GroundingError(f"{cfg.filename or 'the config'}: cannot build the test pipeline: {error}") from error

    def forward(self, inputs: list[Request]) -> list[Result]:
        """Run a batch of requests through `model.predict`."""
        if isinstance(self.model, GroundingDetector):
            self._check_words(inputs)
        elif any("candidates" in request.metainfo for request in inputs):
            raise GroundingError(NO_CANDIDATES)
        try:
            keys = [request.image_key() for request in inputs]
            of_key = dict(zip(keys, inputs, strict=True))
            images = self._predictor.encode(keys, lambda new: self._prepare([of_key[key] for key in new]))
            samples = []
            for request, image in zip(inputs, images, strict=True):
                with request.named():
                    request.photo.check_shape(*image.metainfo["ori_shape"][:2])
                samples.append(make_sample(image.metainfo | request.sample_fields()))
            return list(map(_result, inputs, self._predictor.predict(images, samples)))
        except Exception as error:  # each library has a kind of its own for this
            if not is_out_of_memory(error):
                raise
            raise ImageError(f"{inputs[0].photo.name}: out of memory; try a smaller image or batch") from None

    def _prepare(self, requests: list[Request]) -> list[PreparedImage]:
        def begin(request: Request) -> Any:
            with request.named():
                return self.pipeline.begun(request.photo.rgb, request.photo.name)

        pairs = zip(side_by_side(begin, requests), requests, strict=True)
        return [self.pipeline.finished(begun, request.photo.name) for begun, request in pairs]

    def postprocess(self, result: Result, return_datasample: bool = False) -> Any:
        """A result as plain data, or as mmdet's `DetDataSample`."""
        if not return_datasample:
            return result.to_dict()
        known = {"img_id": result.predictions.id, **({"tile": result.tile} if result.tile else {})}
        sample = make_sample({**result.metainfo, **result.request.sample_fields(), **known})
        sample.pred_instances = to_instances(result.predictions, result.request.text)
        return sample

    @cached_property
    def input_side(self) -> int:  # type: ignore[override]
        return self.pipeline.input_side()

    def _masker_options(self) -> dict[str, Any]:
        return {"device": next(self.model.parameters()).device, "fast": self.fast}

    def key(self) -> str:
        """A hash of the weights, of the configs of the model and its preprocessing, and of `fast`."""
        return weights_digest(self.model, ascii((self.cfg.model, image_transforms(self.cfg), self.fast)))

    @cached_property
    def identity(self) -> str:
        """Tells models apart by their settings and a few values of each weight, which takes no time."""
        values = [tensor.flatten()[:4].tolist() for tensor in self.model.state_dict().values()]
        return ascii((self.cfg.get("model"), image_transforms(self.cfg), values))

    def clear_caches(self) -> None:
        """Forget every image and text."""
        self._predictor.clear()


def _result(request: Request, sample: Any) -> Result:
    instances, sample_id = sample.pred_instances.cpu(), sample.get("img_id", request.photo.name)
    found = Predictions.from_instances(sample_id, instances, sample.get("uses_given_phrases", False))
    found = replace(found, extras={name: values for name, values in instances.items() if name not in _DECODED})
    found = found.with_spans(request.phrases or [[(0, len(request.text))]]).best_first()
    return Result(request, found, dict(sample.metainfo_items()))


def _read(examples: PathLike | Examples) -> Examples:
    if not isinstance(examples, (Examples, str, os.PathLike)):
        raise GroundingError(f"the examples are the path of a file or folder of labels, not {type(examples).__name__}")
    return examples if isinstance(examples, Examples) else read_examples(examples)
