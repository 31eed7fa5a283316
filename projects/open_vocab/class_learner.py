"""Teaching `OpenDQDETR` classes from labelled images."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor

from mmground.models.learning import Example
from open_vocab.candidates import Matched
from open_vocab.cell_table import CellTable, Start
from open_vocab.class_fitting import SURE_NAME, fit_heads
from open_vocab.class_heads import OUTPUTS, ClassHeads, KnownClasses, apply_heads, head_inputs, moved_boxes
from open_vocab.descriptors import DESCRIBER, DescribedProposer

if TYPE_CHECKING:
    from open_vocab.detector import OpenDQDETR


class HeadLearner:
    """A `mmground.models.learning.ClassLearner`. A lesson is the (D, K, OUTPUTS) weights of the K prompts' heads."""

    def __init__(self, model: "OpenDQDETR", prompts: Sequence[str]) -> None:
        self.model, self.earlier = model, model.classes.prompts if model.classes else []
        self.known = KnownClasses(list(dict.fromkeys([*self.earlier, *prompts])), model.text_neck)
        if len(set(prompts)) < len(prompts):
            KnownClasses(prompts, model.text_neck)  # which says that they read alike
        self.rows = torch.tensor([self.known.prompts.index(prompt) for prompt in prompts])
        self.asked, self.general = self.known.vectors[0, self.rows], model.general_words
        self.vectors = self.asked if self.general is None else self.general.own_vectors(self.asked)
        is_described = isinstance(model.backbone, DescribedProposer)
        self.encoder = model.backbone if is_described else DescribedProposer(model.backbone, DESCRIBER)
        self.encoder.to(self.vectors.device).eval()
        width = model.neck.in_channels + 2 * self.vectors.shape[1] + self.encoder.look_channels + 1
        self.weight = self.vectors.new_zeros(width, len(self.known.prompts), OUTPUTS)
        if model.neck.heads:
            self.weight[:, : len(self.earlier)] = model.neck.heads.weight
        self.start = self.weight[:, self.rows]

    def _answer(self, maps: Sequence[Tensor], lesson: Tensor) -> Start:
        logits, boxes = (part.flatten(0, 2) for part in self.model.neck.before_heads(maps, len(self.known.prompts)))
        keys = maps[1].flatten(2).transpose(1, 2)
        names = before = keys[0] @ self.vectors.T
        if self.general is not None:
            before = self.general(names.T, keys, torch.zeros_like(self.rows), self.asked).T
        outputs = apply_heads(head_inputs(maps).flatten(0, 2), lesson)
        return Start(names, before + logits[:, self.rows] + outputs[..., 0], boxes[:, self.rows], outputs[..., 1:])

    def fit(
        self, examples: Sequence[Example], subsets: Tensor, wanted: Tensor, afresh: Tensor, is_complete: bool
    ) -> list[Tensor]:
        encoder, device = self.model.encoder, self.vectors.device
        base = self.start * ~afresh.to(device)[:, None]

        def start(maps: Sequence[Tensor]) -> Start:
            own = self._answer(maps, base)
            return own._replace(names=encoder.calibrated(own.names), logits=encoder.calibrated(own.logits))

        adapted = self.model.neck.adapter.logits.out_features if self.model.neck.adapter else 0
        is_taught = base.any(0).any(1) | (self.rows < adapted).to(device)
        fits = fit_heads(CellTable.of(examples, start, is_complete), wanted.to(device), subsets.to(device), is_taught)
        lessons = [torch.where(own.to(device)[:, None], base, self.start) for own in wanted]
        for (subset, label), own in fits.items():
            name = torch.cat([encoder.scale * self.vectors[label], own.bias.new_tensor([encoder.shift])])  # calibrated
            head = torch.zeros_like(base[:, label])
            head[: len(own.weights), :5], head[-1, :5] = own.weights, own.bias
            head[-len(name) :, 0] += own.name_weight * name
            head[-len(name) :, 5] = own.sure_weight * name
            head[-1, 5] -= own.sure_weight * SURE_NAME
            head[:, [0, 5]] /= encoder.scale
            lessons[subset][:, label] += head
        return lessons

    def detect(self, maps: Sequence[Tensor], lesson: Tensor | None = None) -> tuple[Tensor, Tensor]:
        own = self._answer(maps, self.start if lesson is None else lesson)
        matched = Matched(own.logits.T, bbox_cxcywh_to_xyxy(moved_boxes(own.boxes, own.steps)).transpose(0, 1))
        is_class = torch.ones_like(own.logits[0], dtype=torch.bool)
        return self.model.encoder.of_classes(matched, is_class, self.model.bbox_head.repeat_iou)

    def adopt(self, lesson: Tensor, labels: Collection[int], config: Mapping[str, Any]) -> dict[str, Any]:
        model, chosen = self.model, sorted(labels)
        self.weight[:, self.rows[chosen]] = lesson[:, chosen]
        sizes = dict(num_classes=self.weight.shape[1], in_channels=len(self.weight))
        backbone = config["backbone"]
        if model.backbone is not self.encoder:
            backbone = dict(type="DescribedProposer", proposer=backbone, describer=DESCRIBER)
        model.backbone, model.classes, model.neck.heads = self.encoder, self.known, ClassHeads(**sizes).to(self.weight)
        model.neck.heads.weight.copy_(self.weight)
        return {
            **config,
            "backbone": backbone,
            "neck": {**config["neck"], "heads": sizes},
            "classes": self.known.prompts,
        }
