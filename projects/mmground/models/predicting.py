"""From encoded images and their samples to `pred_instances`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmground.decoding import Answer, decode
from mmground.errors import GroundingError
from mmground.formats.records import rows_by_key
from mmground.models.batches import encode_images, encode_texts
from mmground.models.features import ImageFeatures, Stages, TextFeatures, joined
from mmground.models.samples import candidate_boxes, restore_boxes, rows_of, sample_name
from mmground.spans import phrase_text

if TYPE_CHECKING:
    from mmground.models.detector import GroundingDetector

_CELLS_AT_ONCE, _MIN_TEXTS_AT_ONCE = 100_000, 16


def predict(
    model: "GroundingDetector", pixels: Tensor, samples: list[DetDataSample], rescale: bool = True
) -> list[DetDataSample]:
    """Images of one size run together, so padding never changes a result."""
    if not all(isinstance(sample.get("text"), str) for sample in samples):
        raise GroundingError(
            f"{type(model).__name__} needs a text: `texts=` of DetInferencer, `text_prompt=` of inference_detector"
        )
    rows_by_size = rows_by_key(tuple(sample.img_shape[:2]) for sample in samples)
    for (height, width), rows in rows_by_size.items():
        group, own = [samples[row] for row in rows], pixels if len(rows_by_size) == 1 else pixels[rows]
        predict_encoded(model, encode_images(model, own[..., :height, :width], group), group, rescale=rescale)
    return moved_to(pixels.device, samples)


def moved_to(device: torch.device, samples: list[DetDataSample]) -> list[DetDataSample]:
    """Put the predictions where mmdet's metrics expect them: beside the ground truth."""
    if device.type != "cpu":
        for sample in samples:
            sample.pred_instances = sample.pred_instances.to(device)
    return samples


def predict_encoded(
    model: "GroundingDetector",
    images: ImageFeatures,
    samples: list[DetDataSample],
    stages: Stages | None = None,
    rescale: bool = True,
) -> list[DetDataSample]:
    """Fill each sample's `pred_instances`, on the host. `images.index` gives the image of each sample."""
    texts, counts = encode_texts(model, samples, stages)
    images, given = images.repeat(counts), [candidate_boxes(sample) for sample in samples]
    if any("candidates" in sample for sample in samples):
        images = model.with_candidates(
            images, [own for own, count in zip(given, counts, strict=True) for _ in range(count)]
        )
    outputs = _in_parts((stages or model).ground, images, texts)
    texts = texts.masks_on_host()
    for sample, boxes, (start, stop) in zip(samples, given, pairwise(accumulate(counts, initial=0)), strict=True):
        own = tuple(output[start:stop] for output in outputs), texts[start:stop], sample
        is_classes = sample.get("class_prompts")  # a subclass's own `decode` expects its own `queries`
        instances = as_instances(answer_of(model, *own), sample) if is_classes else model.decode(*own)
        if rescale:
            instances.bboxes = restore_boxes(instances.bboxes, sample)
        sample.pred_instances = instances[:0] if "candidates" in sample and not len(boxes) else instances
    return samples


def _in_parts(ground: Callable[..., Any], images: ImageFeatures, texts: TextFeatures) -> list[Tensor]:
    """The outputs on the host, in fp32. A long class list runs a part at a time, which bounds its memory."""
    count, cells = len(texts.features), sum(level[0, 0].numel() for level in images.maps)
    step = max(_MIN_TEXTS_AT_ONCE, _CELLS_AT_ONCE // cells)
    if count <= step or images.index is None:
        outputs = (output.detach().cpu() for output in ground(images, texts))
        return [output.float() if output.is_floating_point() else output for output in outputs]
    rows = [slice(start, start + step) for start in range(0, count, step)]
    parts = [_in_parts(ground, replace(images, index=images.index[part]), texts[part]) for part in rows]
    return list(map(joined, zip(*parts, strict=True)))


def answer_of(
    model: "GroundingDetector", outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample
) -> Answer:
    """One sample's answer, from the outputs of its rows on the host."""
    named = model.named_outputs(outputs, texts)
    if not {"boxes", "scores"} <= named.keys():
        raise GroundingError(f"{type(model).__name__} needs `named_outputs` with `boxes` and `scores` for this")
    return decode(as_arrays(named, sample), texts.offsets.numpy(), rows_of(model, sample), sample, model.reading)


def as_arrays(named: Mapping[str, Tensor], sample: DetDataSample) -> dict[str, np.ndarray]:
    arrays = {name: value.numpy() for name, value in named.items()}
    if np.isnan(arrays["boxes"]).any() or not np.isfinite(arrays["scores"]).all():
        raise GroundingError(f"{sample_name(sample)}: the model's output is not finite; check its weights")
    return arrays


def as_instances(answer: Answer, sample: DetDataSample) -> InstanceData:
    """An answer in the network's input pixels. The sample is marked if its given phrases were read."""
    height, width = sample.img_shape[:2]
    instances = InstanceData(
        bboxes=torch.from_numpy(answer.boxes).clamp(0, 1) * torch.tensor([width, height, width, height]),
        scores=torch.from_numpy(answer.scores),
        labels=torch.from_numpy(answer.labels),
        spans=answer.spans,
        label_names=[phrase_text(sample.text, spans) for spans in answer.spans],
    )
    if answer.phrase_scores is not None:
        instances.phrase_scores = torch.from_numpy(answer.phrase_scores)
    if answer.uses_given_phrases:
        sample.set_metainfo({"uses_given_phrases": True})
    return instances
