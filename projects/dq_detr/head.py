"""The dual-query head: queries, decoder, denoising and losses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn

from dq_detr.decoder import DecoderLayer, Placement, named_part
from dq_detr.denoising import Denoising
from dq_detr.losses import Criterion
from dq_detr.matcher import Matcher, denoising_matches
from dq_detr.memory import Memory
from dq_detr.phrases import PhrasePredictor, phrase_mask
from dq_detr.queries import Queries, random_anchors
from dq_detr.targets import build_targets
from mmground.errors import GroundingError
from mmground.models import ImageFeatures, TextFeatures
from mmground.models.extraction import extract_instances
from mmground.models.layers import is_mixed_precision, mlp, run_layer, sine_code
from mmground.models.samples import restore_boxes


@MODELS.register_module()
class DualQueryHead(BaseModule):
    """Pairs of an image query, which finds a box, and a text query, which finds its phrase.

    It works under any detector that can give it `ImageFeatures` and `TextFeatures` of width `embed_dims`.

    Args:
        num_queries: The number of pairs.
        phrase_dims, temperature: D1 and τ of Eq. 2.
        mask_ratio: A token is in a phrase when it has this share of the likeliest token's probability.
        mask_attention, dual_queries, share_positions: The switches of the paper's Table 5.
        denoising: Arguments of `Denoising`; None or no groups turn it off.
        matcher, criterion: Arguments of `Matcher` and `Criterion`.
        with_cp: Recompute each layer in the backward pass.
        start, attention, refine: How queries start, attend and refine their box; the defaults are the paper's.
        switches: `text_queries`, `gaussian_attention` and `box_sampling` choose those three by True or False.
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_queries: int = 100,
        num_layers: int = 6,
        num_heads: int = 8,
        feedforward_dims: int = 2048,
        dropout: float = 0.1,
        phrase_dims: int = 64,
        temperature: float = 0.07,
        mask_ratio: float = 0.5,
        mask_attention: bool = True,
        dual_queries: bool = True,
        share_positions: bool = True,
        denoising: dict[str, Any] | None = {},  # noqa: B006 (never changed; None means off)
        matcher: dict[str, Any] | None = None,
        criterion: dict[str, Any] | None = None,
        with_cp: bool = False,
        start: dict[str, Any] | None = None,
        attention: dict[str, Any] | None = None,
        refine: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
        **switches: bool,
    ) -> None:
        super().__init__(init_cfg)
        if not 0 < mask_ratio <= 1:
            raise GroundingError(f"DualQueryHead: mask_ratio lies above 0 and up to 1, not at {mask_ratio}")
        start = named_part(start, "LearnedQueries", switches.pop("text_queries", None), "TextQueries")
        attention = named_part(
            attention, "AnchorAttention", switches.pop("gaussian_attention", None), "GaussianAttention"
        )
        refine = named_part(refine, "LogitRefinement", switches.pop("box_sampling", None), "BoxSampler")
        if switches:
            raise TypeError(f"DualQueryHead got an unexpected keyword argument {next(iter(switches))!r}")
        members = 2 if dual_queries else 1
        self.embed_dims = embed_dims
        self.num_queries = num_queries
        self.max_boxes: int | None = num_queries  # of one text, in training
        self.mask_ratio = mask_ratio
        self.mask_attention = mask_attention
        self.with_cp = with_cp
        self.start = MODELS.build(dict(embed_dims=embed_dims, num_queries=num_queries, num_members=members, **start))
        self.modality = nn.Parameter(torch.randn(2, 1, embed_dims)) if dual_queries else None
        unshared = dual_queries and not share_positions
        self.own_anchor_logits = nn.Parameter(random_anchors(num_queries)) if unshared else None
        with_denoising = denoising is not None and denoising.get("num_groups") != 0
        self.denoising = Denoising(embed_dims, members, **(denoising or {})) if with_denoising else None
        self.anchor_position = mlp(2 * embed_dims, embed_dims, embed_dims)
        self.layers = nn.ModuleList(
            DecoderLayer(embed_dims, num_heads, feedforward_dims, dropout, number == 0, attention=attention)
            for number in range(num_layers)
        )
        self.samplers: Any = nn.ModuleList(MODELS.build({"embed_dims": embed_dims, **refine}) for _ in self.layers)
        self.norm = nn.LayerNorm(embed_dims)
        self.box = mlp(embed_dims, embed_dims, embed_dims, 4, start_small=True)
        self.phrase = PhrasePredictor(embed_dims, phrase_dims, temperature)
        self.matcher = Matcher(**(matcher or {}))
        self.drops_extra_boxes = self.matcher.drop_extra_boxes
        self.criterion = Criterion(**(criterion or {}))

    def forward(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) boxes as fractions cx, cy, w, h, and (B, Q, T + 1) probabilities whose last is no-phrase."""
        memory = Memory.build(images, texts)
        boxes, log_probabilities = self.run_decoder(self.start_queries(memory)[0], memory, every_layer=False)
        return boxes[-1], log_probabilities[-1].exp()

    def loss(
        self, images: ImageFeatures, texts: TextFeatures, batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """The losses of every layer. Samples give `text`, `tokens_positive`, `img_shape` and `gt_instances`."""
        memory, targets = Memory.build(images, texts), build_targets(batch_data_samples, texts)
        queries, reading = self.start_queries(memory)
        if self.denoising is not None:
            queries = self.denoising(queries, targets)
        boxes, phrases = (torch.stack(layers) for layers in self.run_decoder(queries, memory))

        count = self.num_queries
        may_overflow = is_mixed_precision(boxes)
        with torch.autocast(boxes.device.type, enabled=False):
            ordinary = boxes[:, :, :count], phrases[:, :, :count]
            sums = self.criterion(*ordinary, targets, self.matcher(*ordinary, targets, may_overflow))
            if self.denoising is not None:
                groups = self.denoising.num_groups
                matches = denoising_matches(targets, groups, len(boxes))
                noised = self.criterion(boxes[:, :, count:], phrases[:, :, count:], targets, matches, False)
                sums |= {f"dn_{name}": value / groups for name, value in noised.items()}
        prefixes = [f"d{layer}." for layer in range(len(boxes) - 1)] + [""]
        losses = {
            prefix + name: value
            for name, values in sums.items()
            for prefix, value in zip(prefixes, (values / targets.count).unbind(), strict=True)
        }
        return losses | self.start.loss(memory, reading, targets)

    def predict(
        self,
        images: ImageFeatures,
        texts: TextFeatures,
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = True,
    ) -> list[InstanceData]:
        """Each sample's `pred_instances`: every query, best first."""
        boxes, probabilities = (output.detach().cpu() for output in self(images, texts))
        results = []
        for row, sample in enumerate(batch_data_samples):
            instances = extract_instances(boxes[row], probabilities[row], texts.offsets[row], sample, self.mask_ratio)
            if rescale:
                instances.bboxes = restore_boxes(instances.bboxes, sample)
            results.append(instances)
        return results

    def start_queries(self, memory: Memory) -> tuple[Queries, Any]:
        """The first layer's input, and what `start` read for it."""
        reading = self.start.read(memory)
        queries = self.start(memory, reading)
        if self.own_anchor_logits is not None:
            queries = replace(queries, own_anchors=self.own_anchor_logits.sigmoid().expand_as(queries.anchors))
        return queries, reading

    def run_decoder(
        self, queries: Queries, memory: Memory, every_layer: bool = True
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Figure 4. Each layer's boxes and phrase log-probabilities; without `every_layer`, only the phrases needed."""
        texts, anchors = memory.texts, queries.anchors
        content = queries.content if self.modality is None else queries.content + self.modality
        keys = self.phrase.keys(texts.features)
        text_mask = texts.is_token[:, None].expand(-1, anchors.shape[1], -1)  # the first layer sees every token
        all_boxes, all_phrases = [], []
        for layer, refinement in zip(self.layers, self.samplers, strict=True):
            content = refinement.look(content, anchors, queries, memory)
            placement = self.place(queries, anchors, text_mask, texts.is_token)
            content = run_layer(layer, self.with_cp, content.flatten(1, 2), placement, memory).reshape(content.shape)
            output = self.norm(content)
            all_boxes.append(refinement.move(anchors, self.box(output[:, 0]).float()))
            anchors = all_boxes[-1].detach().clamp(1e-3, 1)
            if every_layer or self.mask_attention or layer is self.layers[-1]:
                all_phrases.append(self.phrase(output[:, -1], keys, texts.is_token, queries.phrase_prior))
            if self.mask_attention:
                text_mask = phrase_mask(all_phrases[-1].exp(), texts.is_word, self.mask_ratio)
        return all_boxes, all_phrases

    def place(self, queries: Queries, anchors: Tensor, text_mask: Tensor, is_token: Tensor) -> Placement:
        """Give each member of a pair its positional parts (Table 1)."""
        members = queries.content.shape[1]
        if queries.own_anchors is None:
            position = self.anchor_position(sine_code(anchors, self.embed_dims // 2)).repeat(1, members, 1)
            anchors, text_mask = anchors.repeat(1, members, 1), text_mask.repeat(1, members, 1)
        else:
            anchors = torch.cat([anchors, queries.own_anchors], 1)
            position = self.anchor_position(sine_code(anchors, self.embed_dims // 2))
            text_mask = torch.cat([is_token[:, None].expand_as(text_mask), text_mask], 1)
        may_attend = None if queries.may_attend is None else queries.may_attend.repeat(1, members, members)[:, None]
        if queries.pair_bias is not None:
            may_attend = queries.pair_bias.repeat(1, 1, members, members)
        return Placement(anchors, position, text_mask, may_attend)
