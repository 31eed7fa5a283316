"""Between mmdet's `DetDataSample` and our own types: its name, its prompts, its boxes and its `pred_instances`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mmground.decoding import Prompt, Reading, decode
from mmground.errors import GroundingError
from mmground.formats.fields import located
from mmground.formats.mmdet_form import read_form
from mmground.formats.predictions import Predictions
from mmground.spans import given_phrases

_host_copies = WeakTensorKeyDictionary()  # a label tensor: its version then, and its copy


def make_sample(metainfo: Mapping[str, Any]) -> DetDataSample:
    """`DetDataSample(metainfo=...)` without its deep copy of every value, which is slow for a long class list."""
    sample = DetDataSample()
    for name, value in metainfo.items():
        sample.set_field(value, name, field_type="metainfo")
    return sample


def sample_name(sample: DetDataSample) -> str:
    """How an error message names a sample."""
    img_id, path = sample.get("img_id"), sample.get("img_path")
    name = f"the text {str(sample.text)[:60]!r}" if img_id is None else f"sample {img_id!r}"
    return f"{name} ({path})" if path else name


def read_sample(sample: DetDataSample) -> DetDataSample:
    """The sample, changed in place to our form if it has one of mmdet's; see `read_form`."""
    phrases = sample.get("tokens_positive")  # -1 stays a bare text, whose predictions must not depend on its boxes
    is_ours = isinstance(sample.get("text", ""), str) and isinstance(phrases, list | tuple | int | None)
    if not is_ours or "phrase_ids" in sample or "phrases" in sample:
        has_labels = "labels" in (truth := sample.get("gt_instances", ()))
        with located(sample_name(sample)):
            changes, labels = read_form(sample, truth.labels.tolist() if has_labels else [])
        sample.set_metainfo(changes)
        if has_labels:
            truth.labels = truth.labels.new_tensor(labels)
    return sample


def labels_on_host(samples: Sequence[DetDataSample]) -> list[np.ndarray]:
    """The labels of the samples that have some. They are read from the device in one copy, and only if they are new."""
    labels = [sample.gt_instances.labels for sample in samples if "labels" in sample.get("gt_instances", ())]
    if any(_host_copies.get(each, [None])[0] != each._version for each in labels):
        for each, copy in zip(labels, torch.cat(labels).cpu().split(list(map(len, labels))), strict=True):
            _host_copies[each] = each._version, copy.numpy()
    return [_host_copies[each][1] for each in labels]


def phrase_labels(samples: Sequence[DetDataSample]) -> list[np.ndarray]:
    """For each sample, the index of each box's phrase, on the host. A bare text is one phrase, under any one label."""
    parts = labels_on_host(samples)
    for row, sample in enumerate(samples):
        count = len(given_phrases(sample))
        if not count and len(set(parts[row])) < 2:
            parts[row] = np.zeros_like(parts[row])
        elif wrong := [label for label in parts[row] if not 0 <= label < count]:
            raise GroundingError(
                f"{sample_name(sample)}: a box's label, {max(wrong)}, is not the index of a phrase; "
                f"`tokens_positive` has {count}"
            )
    return parts


def prompt_sample(sample: DetDataSample, prompt: Prompt) -> DetDataSample:
    """The training sample of one prompt: its text, its phrases, and their boxes and masks."""
    if prompt.text == sample.text and len(prompt.phrases) == len(given_phrases(sample)):
        return sample
    labels, types = list(prompt.phrases), sample.get("phrase_types")
    changes = {
        "text": prompt.text,
        "tokens_positive": list(prompt.phrases.values()),
        "phrase_types": types and [types[label] for label in labels],
    }
    part = make_sample(dict(sample.metainfo_items()) | changes)
    if "stored_features" in sample:
        part.stored_features = sample.stored_features
    if "labels" in sample.get("gt_instances", ()):
        kept, places = np.nonzero(phrase_labels([sample])[0][:, None] == np.array(labels))
        part.gt_instances = truth = sample.gt_instances[kept]
        truth.labels = truth.labels.new_tensor(places)
    return part


def candidate_boxes(sample: DetDataSample) -> Tensor:
    """The sample's `candidates` that show in the image, from its own pixels to fractions of the network's input."""
    boxes = input_boxes(torch.tensor(sample.get("candidates", ()), dtype=torch.float32).reshape(-1, 4), sample)
    boxes = (boxes / torch.tensor(sample.img_shape[1::-1]).repeat(2)).clamp(0, 1)
    return boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]


def _scale_and_offset(boxes: Tensor, sample: DetDataSample) -> Tensor:
    return boxes.new_tensor([sample.get("scale_factor", (1, 1)), sample.get("pad_offset", (0, 0))]).repeat(1, 2)


def input_boxes(boxes: Tensor, sample: DetDataSample) -> Tensor:
    """Map xyxy boxes from the original image to the network's input; the reverse of `restore_boxes`."""
    scale, offset = _scale_and_offset(boxes, sample)
    return boxes * scale + offset


def restore_boxes(boxes: Tensor, sample: DetDataSample) -> Tensor:
    """Map xyxy boxes from the network's input to the original image, and clip them to it.

    The test pipeline is taken to have scaled by `scale_factor` (x, y) and then shifted by `pad_offset` (left, top).
    """
    scale, offset = _scale_and_offset(boxes, sample)
    height, width = sample.get("ori_shape", sample.img_shape)[:2]
    return ((boxes - offset) / scale).clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))


def finish_instances(instances: InstanceData, sample: DetDataSample, rescale: bool) -> InstanceData:
    """Turn any `query_masks` into `masks`. With `rescale`, those and the boxes get the original image's pixels."""
    if "query_masks" in instances:
        from mmground.models.masks import paste_masks

        paste_masks(instances, sample, rescale)
    if rescale:
        instances.bboxes = restore_boxes(instances.bboxes, sample)
    return instances


def decode_instances(
    outputs: Mapping[str, Tensor], offsets: Tensor, prompts: Sequence[Prompt], sample: DetDataSample, reading: Reading
) -> InstanceData:
    """`mmground.decoding.decode` for tensors on the host: `pred_instances` in the pixels of the network's input.

    The sample is marked `uses_given_phrases` if the boxes depend on its phrases.
    """
    arrays = {name: value.numpy() for name, value in outputs.items()}
    if np.isnan(arrays["boxes"]).any() or not np.isfinite(arrays["scores"]).all():
        raise GroundingError(f"{sample_name(sample)}: the model's output is not finite; check its weights")
    predictions = decode(arrays, offsets.numpy(), prompts, sample, reading)
    if predictions.uses_given_phrases:
        sample.set_metainfo({"uses_given_phrases": True})
    instances = to_instances(predictions, sample.text)
    instances.bboxes = instances.bboxes * torch.tensor(sample.img_shape[1::-1]).repeat(2)
    return instances


def to_instances(predictions: Predictions, text: str) -> InstanceData:
    """Predictions as mmdet's `pred_instances`; the reverse of `Predictions.from_instances`."""
    names = ("scores", "labels", "spans", "phrase_scores", "masks", "is_subject")
    fields = {name: getattr(predictions, name) for name in names}
    fields |= {"bboxes": predictions.boxes, "label_names": predictions.phrases(text), **predictions.extras}
    instances = InstanceData()
    for name, values in fields.items():
        if isinstance(values, np.ndarray):
            values = torch.as_tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None)
        if values is not None:
            setattr(instances, name, values)
    if predictions.track_ids is not None:
        instances.track_ids = predictions.track_ids
    return instances
