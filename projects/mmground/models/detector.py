"""The base of every detector that reads a caption, and all that the rest of mmground knows of one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmground.decoding import Reading
from mmground.errors import NO_CANDIDATES, GroundingError
from mmground.models import batches, predicting
from mmground.models.features import ImageFeatures, TextFeatures, TextOutput, Tokens
from mmground.models.learning import ClassLearner
from mmground.models.samples import rows_of
from mmground.models.tokenization import TextTokenizer


class PhraseVectors(Protocol):
    """A frozen encoder of single phrases, whose output the feature cache stores for training."""

    phrase_encoder: nn.Module
    vector_settings: Any  # what the vectors depend on, beside that module's weights

    def true_phrases(self, sample: DetDataSample) -> list[str]:
        """The phrases whose vectors a training sample needs."""

    def vectors_of(self, phrases: Sequence[str]) -> Tensor:
        """(P, D)."""


@dataclass
class FineTuning:
    """What `mmground finetune` changes in a model's config."""

    options: dict[str, Any] = field(default_factory=dict)  # with dotted keys, as in --cfg-options
    new_weights: list[str] = field(default_factory=list)  # prefixes of those that start anew
    keeps_threshold: bool = False  # or else the val data chooses a new one


class GroundingDetector(BaseDetector):
    """Three `Stages`, and `decode`. Training, the feature cache, inference and an export all run a network by them.

    A subclass gives `ground` and `loss`, and either `named_outputs` or a `decode` of its own. One without a
    `backbone` gives `extract_feat`, and one without a `language_model` gives `encode_tokens` and `tokenizer`.

    Args:
        backbone, neck: Give the image's feature maps. The feature cache stores the backbone's output.
        language_model: An `HFTextEncoder`.
        bbox_head: The head.
        feature_augment: Changes the backbone's maps in training; see `MirrorFeatures`.
        test_cfg: `split_lists=True` asks each item of a text such as "cat . red cup" by itself.
            `follow_wording=True` corrects a phrase finder's scores by counts and by words such as "with".

    Attributes:
        comes_trained: Building it loads all of its weights, so that it needs no file.
        takes_padding: Its backbone gives the same maps for an image that is padded.
        chooses_one: A text names one thing, so tiles keep one box for it, and a track follows that thing alone.
    """

    comes_trained = False
    takes_padding = True
    chooses_one = False

    def __init__(
        self,
        backbone: dict[str, Any] | None = None,
        language_model: dict[str, Any] | None = None,
        bbox_head: dict[str, Any] | None = None,
        neck: dict[str, Any] | None = None,
        feature_augment: dict[str, Any] | None = None,
        train_cfg: dict[str, Any] | None = None,
        test_cfg: dict[str, Any] | None = None,
        data_preprocessor: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor, init_cfg=init_cfg)
        configs = (backbone, neck, language_model, bbox_head, feature_augment)
        parts: list[Any] = [MODELS.build(cfg) if cfg else None for cfg in configs]
        self.backbone, self.neck, self.language_model, self.bbox_head, self.feature_augment = parts
        self.train_cfg = train_cfg or {}
        self.test_cfg = test_cfg or {}
        if feature_augment and not self.has_usual_stage("extract_feat"):
            raise GroundingError(
                f"{type(self).__name__}: `feature_augment` acts between the backbone and the neck, so override "
                "`apply_neck` and not `extract_feat`, or set feature_augment=None"
            )

    # What a model declares.

    @property
    def tokenizer(self) -> TextTokenizer:
        return self.language_model.tokenizer

    @property
    def reading(self) -> Reading:
        """How it takes texts, lists and classes."""
        splits, follows = (bool(self.test_cfg.get(key)) for key in ("split_lists", "follow_wording"))
        return Reading(splits_lists=splits, follows_wording=follows)

    @property
    def max_boxes(self) -> int | None:
        """The most boxes of one text that it can be trained on."""
        return None

    @property
    def phrase_vectors(self) -> PhraseVectors | None:
        return None

    def probe_size(self, height: int, width: int) -> tuple[int, int]:
        """The size of the made-up images that trace and check the model: one that it takes, near the one asked for."""
        return height, width

    def queries(self, sample: DetDataSample) -> list[str]:
        """The texts that the network is asked for a sample that is no class list, each in a row of its own."""
        return [row.text for row in rows_of(self, sample)]

    def keep_rounds(self) -> None:
        """From now on, add to each answer what it read in each round. A model without rounds ignores this."""

    def with_candidates(self, images: ImageFeatures, boxes: Sequence[Tensor]) -> ImageFeatures:
        """Maps with which `ground` chooses among another detector's xyxy boxes, given as fractions for each text."""
        raise GroundingError(NO_CANDIDATES)

    def fine_tuning(self, classes: Sequence[str], most_boxes: int) -> FineTuning:
        """The changes for data with these class prompts, or none, and with up to so many boxes for a text."""
        return FineTuning()

    def class_learner(self, prompts: Sequence[str]) -> ClassLearner | None:
        """What teaches it these classes without training, if it can be taught so."""
        return None

    # The stages.

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.apply_neck(self.backbone(batch_inputs))

    def apply_neck(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """All of the image stage that follows the backbone, and so the feature cache."""
        return tuple(maps if self.neck is None else self.neck(maps))

    def encode_tokens(self, tokens: Tokens) -> TextOutput:
        return self.apply_text_neck(tokens, batches.run_language_model(self, tokens))

    def apply_text_neck(self, tokens: Tokens, features: Tensor) -> TextOutput:
        """All of the text stage that follows the language model, and so the feature cache."""
        return features

    @abstractmethod
    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The raw outputs, each with a row for each text. Tensor operations only, so that it can be exported."""

    def encode_images(self, batch_inputs: Tensor, samples: Sequence[DetDataSample]) -> ImageFeatures:
        """The image stage for a `loss`, with the feature cache and `feature_augment`, which may move the boxes."""
        return batches.encode_images(self, batch_inputs, samples)

    def encode_texts(self, samples: Sequence[DetDataSample]) -> tuple[TextFeatures, list[int]]:
        """The text stage for a `loss`, with the feature cache; and how many rows each sample has."""
        return batches.encode_texts(self, samples)

    def has_usual_stage(self, name: str) -> bool:
        """Whether `extract_feat` or `encode_tokens` is an encoder and then a neck, with nothing around them."""
        return getattr(type(self), name) is getattr(GroundingDetector, name)

    # From outputs to answers.

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        """The outputs of `ground` as an export returns them, and as `mmground.decoding.decode` reads them."""
        return {f"output_{number}": output for number, output in enumerate(outputs)}

    def decode(self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample) -> InstanceData:
        """One sample's `pred_instances`, in the network's input pixels, from the rows of its queries on the host."""
        return predicting.as_instances(predicting.answer_of(self, outputs, texts, sample), sample)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        """Fill each sample's `pred_instances`, on the model's device."""
        return predicting.predict(self, batch_inputs, batch_data_samples, rescale)

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> tuple[Tensor, ...]:
        texts, counts = self.encode_texts(batch_data_samples or [])
        return self.ground(self.encode_images(batch_inputs, batch_data_samples or []).repeat(counts), texts)
