"""The Python entry for inference."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.infer import BaseInferencer

from mmground.apis.base import Inferencer
from mmground.apis.loading import load_model
from mmground.bundled.catalog import DEFAULT_MODEL
from mmground.errors import GroundingError, is_out_of_memory
from mmground.files import PathLike
from mmground.models import GroundingDetector, Stages
from mmground.models.weights import weights_digest
from mmground.pictures import DEFAULT_THRESHOLD
from mmground.runtime.answering import MEMO_BYTES, Answerer
from mmground.runtime.fast import build_stages
from mmground.runtime.folding import shallow_copy
from mmground.runtime.language import LanguageCheck
from mmground.runtime.preprocessing import ImagePreprocessor, image_transforms
from mmground.runtime.queries import Query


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
        model, weights, device, cfg_options, trust: As in `mmground.apis.loading.load_model`.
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
        trust: bool = False,
        cache_bytes: int = MEMO_BYTES,
        show_progress: bool = False,
    ) -> None:
        # The base class's constructor is left out: it unpickles the checkpoint, and makes do with random weights.
        self._set_up(*load_model(model, weights, device, cfg_options, trust), fast, rounds, cache_bytes, show_progress)

    @classmethod
    def from_model(
        cls,
        model: torch.nn.Module,
        cfg: Config,
        *,
        fast: bool = False,
        rounds: bool = False,
        cache_bytes: int = MEMO_BYTES,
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
        self.class_thresholds = dict(cfg.get("class_thresholds") or {})
        self.pipeline = self._init_pipeline(cfg)
        self.stages: Stages | None = None
        if isinstance(model, GroundingDetector):
            if rounds:
                model = shallow_copy(model)  # the caller's own stays as it is
                model.keep_rounds()
            self.stages = build_stages(model, fast)
            self._check_words = LanguageCheck(model.tokenizer.reader or model.tokenizer.backend, self.classes)
        elif fast:
            raise GroundingError(f"the fast path needs a `GroundingDetector`, and {type(model).__name__} is none")
        self._answerer = Answerer(model, self.pipeline, self.stages, cache_bytes)

    def _init_pipeline(self, cfg: Config) -> ImagePreprocessor:
        try:
            return ImagePreprocessor(cfg, self.model)
        except (AssertionError, AttributeError, LookupError, TypeError) as error:
            raise GroundingError(f"{cfg.filename or 'the config'}: cannot build the test pipeline: {error}") from error

    def forward(self, inputs: list[Query]) -> list[DetDataSample]:
        """A sample with `pred_instances` for each query of a batch."""
        if self.stages is not None:
            self._check_words(inputs)
        try:
            return self._answerer(inputs)
        except Exception as error:  # each library has a kind of its own for this
            if not is_out_of_memory(error):
                raise
            raise GroundingError(f"{inputs[0].photo.name}: out of memory; try a smaller image or batch") from None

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
