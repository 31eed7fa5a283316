"""Fits the class heads of `OpenDQDETR` on labelled images."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor

from mmground.models.learning import Example
from open_vocab.candidates import Matched
from open_vocab.cell_table import CellOutputs, CellTable
from open_vocab.class_fitting import SURE_NAME, fit_heads
from open_vocab.class_heads import OUTPUTS, ClassHeads, KnownClasses, apply_heads, head_inputs, moved_boxes
from open_vocab.descriptors import DESCRIBER, DescribedProposer


class HeadLearner:
    """A `mmground.models.learning.ClassLearner`. Its heads are one (D, K, OUTPUTS) tensor for the K `prompts`.

    Of `model`, it reads only the frozen parts, the calibration and earlier class heads, and no trained weight.
    """

    def __init__(self, model: Any, prompts: Sequence[str]) -> None:
        self.model, self.hypernyms = model, model.general_words
        earlier = model.classes.prompts if model.classes else []
        self.known = KnownClasses(list(dict.fromkeys([*earlier, *prompts])), model.text_neck)
        if len(set(prompts)) < len(prompts):
            KnownClasses(prompts, model.text_neck)  # raises, and names the two classes
        self.rows = torch.tensor([self.known.prompts.index(prompt) for prompt in prompts])
        self.prompt_vectors = vectors = self.known.vectors[0, self.rows]
        self.vectors = vectors if self.hypernyms is None else self.hypernyms.table_vectors(vectors)
        is_described = isinstance(model.backbone, DescribedProposer)
        self.encoder = model.backbone if is_described else DescribedProposer(model.backbone, DESCRIBER)
        self.encoder.to(vectors.device).eval()
        width = model.neck.in_channels + 2 * vectors.shape[1] + self.encoder.look_channels + 1
        self.weight = vectors.new_zeros(width, len(self.known.prompts), OUTPUTS)
        if model.neck.heads:
            self.weight[:, : len(earlier)] = model.neck.heads.weight
        self.base_heads = self.weight[:, self.rows]

    def _run(self, maps: Sequence[Tensor], heads: Tensor) -> CellOutputs:
        """The outputs with these heads, not yet calibrated."""
        added, boxes = (part.flatten(0, 2) for part in self.model.neck.before_heads(maps, len(self.known.prompts)))
        keys = maps[1].flatten(2).transpose(1, 2)
        names = logits = keys[0] @ self.vectors.T
        if self.hypernyms is not None:
            logits = self.hypernyms(names.T, keys, torch.zeros_like(self.rows), self.prompt_vectors).T
        outputs = apply_heads(head_inputs(maps).flatten(0, 2), heads)
        return CellOutputs(names, logits + added[:, self.rows] + outputs[..., 0], boxes[:, self.rows], outputs[..., 1:])

    def fit(
        self, examples: Sequence[Example], subsets: Tensor, wanted: Tensor, afresh: Tensor, is_complete: bool
    ) -> list[Tensor]:
        encoder, device = self.model.encoder, self.vectors.device
        prior, wanted = self.base_heads * ~afresh.to(device)[:, None], wanted.to(device)

        def run(maps: Sequence[Tensor]) -> CellOutputs:
            names, logits, boxes, steps = self._run(maps, prior)
            return CellOutputs(encoder.calibrated(names), encoder.calibrated(logits), boxes, steps)

        has_head = prior.any(0).any(1) | (self.rows < self.model.neck.num_adapted).to(device)
        fits = fit_heads(CellTable.of(examples, run, is_complete), wanted, subsets.to(device), has_head)
        heads = [torch.where(is_wanted[:, None], prior, self.base_heads) for is_wanted in wanted]
        for (subset, label), fit in fits.items():
            name = torch.cat([encoder.scale * self.vectors[label], fit.bias.new_tensor([encoder.shift])])  # calibrated
            head = torch.zeros_like(prior[:, label])
            head[: len(fit.weights), :5], head[-1, :5] = fit.weights, fit.bias
            head[-len(name) :, 0] += fit.name_weight * name
            head[-len(name) :, 5] = fit.sure_weight * name
            head[-1, 5] -= fit.sure_weight * SURE_NAME
            head[:, [0, 5]] /= encoder.scale
            heads[subset][:, label] += head
        return heads

    def detect(self, maps: Sequence[Tensor], heads: Tensor | None = None) -> tuple[Tensor, Tensor]:
        _, logits, boxes, steps = self._run(maps, self.base_heads if heads is None else heads)
        matched = Matched(logits.T, bbox_cxcywh_to_xyxy(moved_boxes(boxes, steps)).transpose(0, 1))
        is_class = torch.ones_like(logits[0], dtype=torch.bool)
        return self.model.encoder.of_classes(matched, is_class, self.model.bbox_head.repeat_iou)

    def adopt(self, heads: Tensor, labels: Collection[int], config: Mapping[str, Any]) -> dict[str, Any]:
        model, chosen, backbone = self.model, sorted(labels), config["backbone"]
        self.weight[:, self.rows[chosen]] = heads[:, chosen]
        sizes = dict(num_classes=self.weight.shape[1], in_channels=len(self.weight))
        if model.backbone is not self.encoder:
            backbone = dict(type="DescribedProposer", proposer=backbone, describer=DESCRIBER)
        model.backbone, model.classes, model.neck.heads = self.encoder, self.known, ClassHeads(**sizes).to(self.weight)
        model.neck.heads.weight.copy_(self.weight)
        return dict(config, backbone=backbone, neck={**config["neck"], "heads": sizes}, classes=self.known.prompts)
