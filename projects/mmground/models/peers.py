"""transformers' zero-shot detectors behind our three stages, so that they meet the same data and metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForZeroShotObjectDetection

from mmground.errors import GroundingError
from mmground.formats.class_lists import class_caption
from mmground.models.detector import GroundingDetector
from mmground.models.extraction import sample_token_masks, to_pixels
from mmground.models.features import ImageFeatures, TextFeatures, Tokens, phrase_token_masks
from mmground.models.pretrained import HFEncoder
from mmground.models.samples import given_phrases
from mmground.models.tokenization import TextTokenizer, hub_backend
from mmground.spans import masks_to_spans, phrase_text

_OWLS, _DINOS = ("owlvit", "owlv2"), ("grounding-dino", "mm-grounding-dino")


class _Whole(HFEncoder):
    auto_class = AutoModelForZeroShotObjectDetection


@MODELS.register_module()
class ZeroShotPeer(GroundingDetector):
    """OWL-ViT, OWLv2, Grounding DINO or MM-Grounding-DINO, for inference and testing. Pair it with `HFImageProcessor`.

    The OWLs cannot find phrases: they are asked each given phrase, or else the whole text, cut to their 16 tokens.
    The DINOs read the whole caption, and a class list as one caption, so their classes do depend on each other.

    Args:
        name, revision: A model on the hub, or a folder.
        class_template: The words around each class's prompt, such as "a photo of a {}".
        max_boxes: For each text that is no class.
        text_threshold: The probability from which a token is in a DINO's phrase; the likeliest always is.
    """

    comes_trained = True

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        class_template: str = "{}",
        max_boxes: int = 100,
        text_threshold: float = 0.25,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"data_preprocessor": dict(type="DetDataPreprocessor"), **kwargs})
        self.peer = _Whole(name, None, True, True, False, revision)
        config = self.peer.model.config
        if config.model_type not in (*_OWLS, *_DINOS):
            raise GroundingError(f"{name}: ZeroShotPeer runs {', '.join(_OWLS + _DINOS)}, not {config.model_type}")
        self.is_owl = config.model_type in _OWLS
        limit = config.text_config.max_position_embeddings if self.is_owl else config.max_text_len
        self._tokenizer = TextTokenizer(*hub_backend(name, self.peer.revision)[:2], limit, truncate=self.is_owl)
        self.class_template, self.max_boxes, self.text_threshold = class_template, max_boxes, text_threshold

    @property
    def tokenizer(self) -> TextTokenizer:
        return self._tokenizer

    def probe_size(self, height: int, width: int) -> tuple[int, int]:
        side = self.peer.model.config.vision_config.image_size if self.is_owl else 224  # a DINO needs 900 cells
        return side, side

    def queries(self, sample: DetDataSample) -> list[str]:
        if self.is_owl:
            return [phrase_text(sample.text, spans) for spans in given_phrases(sample)] or [sample.text]
        return [sample.text if sample.text.rstrip().endswith(".") else f"{sample.text}."]

    def texts_of(self, sample: DetDataSample) -> list[str]:
        if not sample.get("class_prompts"):
            return super().texts_of(sample)
        prompts = self._prompts(sample)
        return prompts if self.is_owl else [f"{class_caption(names)[0]}." for names in self._captions(prompts)]

    def _prompts(self, sample: DetDataSample) -> list[str]:
        return [self.class_template.replace("{}", prompt) for prompt in sample.class_prompts]

    def _captions(self, prompts: Sequence[str]) -> list[list[str]]:
        """The prompts in groups that fit the limit on tokens."""
        groups: list[list[str]] = []
        room = 0
        for prompt in prompts:
            if (room := room - (count := self.tokenizer.count(f"{prompt}.") - 2)) < 0:
                groups.append([])
                room = self.tokenizer.max_tokens - 2 - count
            groups[-1].append(prompt)
        return groups

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.is_owl:
            return (batch_inputs,)  # transformers runs a DINO only whole
        cells = self.peer.model.image_embedder(batch_inputs)[0]
        boxes = self.peer.model.box_predictor(cells.flatten(1, 2), cells).reshape(*cells.shape[:3], 4)
        return cells.permute(0, 3, 1, 2), boxes.permute(0, 3, 1, 2)

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        ids, is_token = (part.to(self.peer.model.device) for part in (tokens.ids, tokens.is_token))
        if not self.is_owl:
            return is_token[..., None].float()
        clip = getattr(self.peer.model, self.peer.model.config.model_type)
        vectors = clip.text_projection(clip.text_model(input_ids=ids, attention_mask=is_token.long())[1])
        return F.normalize(vectors, dim=-1)[:, None].expand(-1, ids.shape[1], -1)

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) boxes as fractions cx, cy, w, h; and an OWL's (B, Q, 1) scores, or a DINO's (B, Q, T)."""
        rows = images.per_text(torch.ones_like(images.maps[0][:, 0, 0, 0]).cumsum(0).long() - 1)
        if self.is_owl:
            cells, boxes = (level.flatten(2).transpose(1, 2) for level in images.maps)
            logits = self.peer.model.class_predictor(cells, texts.features[None, :, 0].expand(cells.shape[0], -1, -1))[
                0
            ]
            return boxes[rows], logits[rows, :, torch.ones_like(rows).cumsum(0) - 1, None].sigmoid()
        assert texts.ids is not None
        found, scores = [], []
        for row, ids, is_token in zip(rows, texts.ids, texts.is_token, strict=True):  # padding would change its answer
            output = self.peer.model(pixel_values=images.maps[0][row][None], input_ids=ids[is_token][None])
            found.append(output.pred_boxes[0])
            scores.append(output.logits[0, :, : len(ids)].sigmoid())
        return torch.stack(found), torch.stack(scores)

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        return {"boxes": bbox_cxcywh_to_xyxy(outputs[0]), "scores": outputs[1].amax(-1)}

    def class_outputs(
        self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample
    ) -> tuple[Tensor, Tensor]:
        if self.is_owl:
            return super().class_outputs(outputs, texts, sample)
        rows, scores = [], []
        for row, names in enumerate(self._captions(self._prompts(sample))):
            for mask in phrase_token_masks(class_caption(names)[1], texts.offsets[row].numpy()):
                rows.append(row)
                scores.append((outputs[1][row] * torch.from_numpy(mask)).amax(-1))
        return bbox_cxcywh_to_xyxy(outputs[0])[rows], torch.stack(scores)

    def decode(self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample) -> InstanceData:
        boxes, probabilities = outputs
        scores, queries = probabilities.amax(-1).topk(min(self.max_boxes, boxes.shape[1]))
        scores, order = scores.flatten().sort(descending=True, stable=True)
        rows, queries, phrases = order // queries.shape[1], queries.flatten()[order], given_phrases(sample)
        instances = InstanceData(bboxes=to_pixels(boxes[rows, queries], sample), scores=scores, labels=rows)
        if self.is_owl:
            sample.set_metainfo({"uses_given_phrases": bool(phrases)})
            instances.spans = [(phrases or [[(0, len(sample.text))]])[row] for row in rows.tolist()]
            shares = F.one_hot(rows, len(boxes)) * scores[:, None]
        else:
            offsets, tokens = texts.offsets[0].numpy(), probabilities[0, queries].numpy()
            is_word = np.array([any(map(str.isalnum, sample.text[start:end])) for start, end in offsets])
            least = np.minimum((tokens * is_word).max(1, keepdims=True), self.text_threshold)
            instances.spans = masks_to_spans((tokens >= least) & is_word, offsets, sample.text)
            shares = torch.from_numpy((tokens[:, None] * sample_token_masks(sample, offsets)).max(-1))
        instances.label_names = [phrase_text(sample.text, spans) for spans in instances.spans]
        if phrases:
            instances.phrase_scores, instances.labels = shares, shares.argmax(1)
        return instances

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        raise GroundingError("a ZeroShotPeer is for inference and testing; to train, start from dq-detr-open")
