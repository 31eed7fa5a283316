"""`resc-open`: ReSC's rounds over the candidates of a frozen open-vocabulary detector."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dq_detr.memory import cell_centres
from mmground.decoding import Reading
from mmground.errors import GroundingError
from mmground.models import ImageFeatures, TextFeatures
from mmground.models.detector import FineTuning
from mmground.models.samples import sample_name
from open_vocab.base import OpenDetector
from open_vocab.indexing import indices
from open_vocab.referring.labels import PARSED, expressions_of, is_parsed
from open_vocab.referring.parser import Parsed


@MODELS.register_module()
class OpenReSC(OpenDetector):
    """The model of `resc-open`.

    A parser finds the subject and the landmarks, the frozen detector proposes their boxes, and rounds choose one.
    A box scores the chance that any candidate is right, times its probability among them. All but the best are held
    to a third, so at most one box reaches a higher threshold. Without `calibration`, the best has that chance alone.

    Its image stage gives the three maps of an `OwlProposer`, and the boxes of `with_candidates`.

    Args:
        encoder: A `CandidateFinder`.
        bbox_head: `CandidateRounds`.
        exists_shift: Added to the logit that anything fits.
        kwargs: As in `OpenDetector`.
    """

    chooses_one = True
    test_settings: ClassVar[dict[str, Any]] = OpenDetector.test_settings | {"with_rounds": bool}

    def __init__(
        self, encoder: dict[str, Any], bbox_head: dict[str, Any], exists_shift: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = MODELS.build(encoder, default_args={"parser": self.text_neck})
        self.bbox_head = MODELS.build(bbox_head, default_args={"num_clues": self.encoder.num_clues})
        self.exists_shift, self.with_rounds = exists_shift, self.test_cfg.get("with_rounds", False)

    @property
    def chooser(self) -> tuple[Any, Any]:
        return self.encoder, self.bbox_head

    @property
    def reading(self) -> Reading:
        return Reading(finds_phrases=False, splits_lists=self.test_cfg.get("split_lists", True) and not self.training)

    def keep_rounds(self) -> None:
        self.with_rounds = True

    def fine_tuning(self, classes: Sequence[str], most_boxes: int) -> FineTuning:
        if classes:
            raise GroundingError("this model learns from referring expressions; for classes, start from dq-detr-open")
        return FineTuning({"optim_wrapper.optimizer.lr": 5e-4}, keeps_threshold=True)

    def apply_neck(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (*maps, torch.zeros_like(maps[2]))

    def with_candidates(self, images: ImageFeatures, boxes: Sequence[Tensor]) -> ImageFeatures:
        """A cell stands for the given box that its own overlaps most, and each given box has at least one cell."""
        maps = [images.per_text(level) for level in images.maps]
        proposed, given = bbox_cxcywh_to_xyxy(maps[2].flatten(2).transpose(1, 2)), torch.zeros_like(maps[3])
        for row, offered in enumerate(each.to(proposed) for each in boxes):
            if len(offered):
                overlaps = bbox_overlaps(proposed[row], offered, "giou")
                best, nearest = overlaps.max(1)
                numbers, cells = linear_sum_assignment(overlaps.T.cpu().numpy(), maximize=True)
                best[cells], nearest[cells] = 1, torch.from_numpy(numbers).to(nearest)
                given[row] = (offered[nearest] * (best > 0.5)[:, None]).T.reshape(given.shape[1:])
        return ImageFeatures(
            (*maps[:3], given), pixels=None if images.pixels is None else images.per_text(images.pixels)
        )

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """(B, K, 4) xyxy boxes, (B, K) scores, the (B, rounds, T) word attention and, if asked for, heat maps."""
        _, keys, _, given = images.maps
        choices, choice = self.choose(images, texts, Parsed(texts.features, *texts.extras), given)
        logits = (
            choice.logits[:, -1] if images.pixels is None else self.second_look(images, texts, choices.boxes, choice)
        )
        scores = self.scores(logits, choice.exists[:, None] + self.exists_shift, choices.boxes, texts.is_word)
        outputs = (choices.boxes, scores, choice.word_attention)
        return (*outputs, _heat_maps(choices.boxes, choice.logits, keys)) if self.with_rounds else outputs

    def scores(self, logits: Tensor, exists: Tensor, boxes: Tensor, is_word: Tensor) -> Tensor:
        """The (B, K) scores of the (B, K, 4) boxes, from their logits and the (B, 1) logit that anything fits."""
        is_best = indices(logits, 1) == logits.argmax(1, keepdim=True)
        any_right = self.any_right(exists, boxes, is_best, is_word)
        scores = any_right * logits.softmax(-1)
        if self.calibration is None:
            return torch.where(is_best, any_right, scores)
        return torch.where(is_best, scores, scores.clamp(max=1 / 3))

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        return dict(zip(("boxes", "scores", "word_attention", "heat_maps"), outputs, strict=False))

    def decode(self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample) -> InstanceData:
        if is_parsed(sample):
            raise GroundingError(f"{sample_name(sample)}: expressions of the type {PARSED!r} are for training only")
        instances = super().decode(outputs, texts, sample)
        return instances[instances.scores > 0]

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        samples, batch = batch_data_samples, self.tokenize(batch_data_samples)
        images = self.encode_images(batch_inputs, samples).repeat(batch.counts)
        texts = batch.spread(self.run_language_model(batch.tokens, batch.stored))
        return self.rounds_losses(images, texts, [(one, each) for one in samples for each in expressions_of(one)])


def _heat_maps(boxes: Tensor, logits: Tensor, like: Tensor) -> Tensor:
    """(B, rounds, H, W): the probabilities of the boxes that cover each cell of the map `like`."""
    centres = cell_centres(torch.zeros_like(like[:1, 0], dtype=torch.bool)).reshape(-1, 2)
    is_inside = ((centres > boxes[..., None, :2]) & (centres < boxes[..., None, 2:])).all(-1)
    return (logits.softmax(-1) @ is_inside.float()).unflatten(-1, like.shape[2:])
