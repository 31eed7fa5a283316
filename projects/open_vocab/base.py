"""What the two open models share: the parser, the frozen detector's boxes, and ReSC's rounds over those."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.dist import is_distributed
from torch import Tensor

from mmground.decoding import Prompt
from mmground.errors import GroundingError
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures, Tokens
from mmground.models.features import upload
from open_vocab.candidates import Matched, match
from open_vocab.referring.choices import Choices
from open_vocab.referring.head import Choice
from open_vocab.referring.labels import Expression, is_parsed, parsed_prompts, true_boxes
from open_vocab.referring.parser import Parsed


class OpenDetector(GroundingDetector):
    """A detector on an `OwlProposer`. One that chooses among a subject's candidates gives `chooser`.

    Args:
        text_neck: A `PhraseFinder`, or for such a model an `ExpressionParser`.
        calibration: The chance that any candidate is right is a logistic regression. These are its bias, and its
            weights of the logit that anything fits, of the log of the best box's share of the image, and of the log of
            the text's tokens.
        second_look: A `SecondLook`, the re-ranker, which has no part in training. `test_cfg.look_again=False` skips it.
    """

    takes_padding = False
    test_settings: ClassVar[dict[str, Any]] = {"split_lists": bool, "look_again": bool}

    def __init__(
        self,
        text_neck: dict[str, Any],
        calibration: Sequence[float] | None = None,
        second_look: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if calibration is not None and len(calibration) != 4:
            raise GroundingError(f"{type(self).__name__}: `calibration` is a bias and three weights, not {calibration}")
        self.text_neck, self.calibration = MODELS.build(text_neck), calibration
        self.reads_pixels = bool(second_look) and self.test_cfg.get("look_again", True)
        self.second_look: Any = None
        if second_look:
            shared = {name: kwargs["data_preprocessor"][name] for name in ("mean", "std")}
            self.second_look = self.build_second_look({"source": self.tokenizer.backend, **shared, **second_look})

    def build_second_look(self, settings: dict[str, Any]) -> Any:
        return MODELS.build(settings)

    @property
    def chooser(self) -> tuple[Any, Any]:
        """Its `CandidateFinder` and its `CandidateRounds`."""
        raise NotImplementedError

    @property
    def phrase_vectors(self) -> Any:
        return self.text_neck

    def init_weights(self) -> None:
        if not self._is_init and self.chooser[0] is not None:
            self.chooser[0].encode_words(self.text_neck)
        super().init_weights()

    def prompts(self, sample: DetDataSample) -> Sequence[Prompt]:
        return parsed_prompts(sample) if is_parsed(sample) else super().prompts(sample)

    def apply_text_neck(self, tokens: Tokens, features: Tensor) -> Any:
        return self.text_neck(tokens.encoded(features))

    def match(self, images: ImageFeatures, vectors: Tensor) -> Matched:
        """The frozen detector's boxes for one vector of each text."""
        return match(images, images.maps[:3], vectors)

    def choose(
        self, images: ImageFeatures, texts: TextFeatures, parsed: Parsed, given: Tensor | None = None
    ) -> tuple[Choices, Choice]:
        """The candidates of each text's subject, and what the rounds make of them."""
        finder, rounds = self.chooser
        with torch.autocast(parsed.words.device.type, enabled=False):
            choices = finder(images, texts, parsed, self.match, given)
        return choices, rounds(choices, parsed.words, texts.is_word)

    def any_right(self, exists: Tensor, boxes: Tensor, is_best: Tensor, is_word: Tensor) -> Tensor:
        """(B, 1): the chance that any of the (B, K, 4) boxes is right, given the (B, 1) logit that anything fits."""
        bias, by_exists, by_area, by_length = self.calibration or (0, 1, 0, 0)
        widths, heights = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
        area = (widths * heights * is_best).sum(1, keepdim=True).clamp(min=1e-4)
        length = is_word.float().sum(1, keepdim=True)
        return (bias + by_exists * exists + by_area * area.log() + by_length * length.log()).sigmoid()

    def rounds_losses(
        self, images: ImageFeatures, texts: TextFeatures, rows: Sequence[tuple[DetDataSample, Expression]]
    ) -> dict[str, Tensor]:
        """The losses of each text's expression. The parser learns only where all have labelled parts."""
        samples, expressions = zip(*rows, strict=True)
        losses = {}
        if all(each.parts is not None for each in expressions):
            parsed, losses["loss_parse"] = self.text_neck.parse_loss(texts, expressions, samples)
        else:
            with self.fixed_parser():
                parsed = self.text_neck(texts)
        choices, choice = self.choose(images, texts, parsed)
        device = choices.boxes.device
        truth = upload(true_boxes([(sample, each.label) for sample, each in rows]), device)
        rivals = upload(true_boxes([(sample, each.rivals_label) for sample, each in rows]), device)
        with torch.autocast(device.type, enabled=False):
            return losses | self.chooser[1].loss(choice, choices, truth, rivals, texts.is_word)

    @contextmanager
    def fixed_parser(self) -> Iterator[None]:
        """In training, the parser runs as it does in a test."""
        self.text_neck.eval()
        with torch.no_grad():
            yield
        self.text_neck.train(self.training)

    def parse_losses(self, losses: dict[str, Any]) -> Any:
        """Several ranks need a gradient for every trained weight, also for those that this batch did not use."""
        total, logged = super().parse_losses(losses)
        sums = [part.sum() for part in self.parameters() if part.requires_grad and is_distributed()]
        return (total + 0 * torch.stack(sums).sum() if sums else total), logged
