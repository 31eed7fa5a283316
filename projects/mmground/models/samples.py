"""Small questions that models ask of a `DetDataSample`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmground.decoding import Prompt, split_prompts
from mmground.formats.fields import located
from mmground.spans import given_phrases

if TYPE_CHECKING:
    from mmground.models.detector import GroundingDetector


def sample_name(sample: DetDataSample) -> str:
    """How an error message names a sample."""
    img_id, path = sample.get("img_id"), sample.get("img_path")
    name = f"the text {sample.text[:60]!r}" if img_id is None else f"sample {img_id!r}"
    return f"{name} ({path})" if path else name


def rows_of(model: "GroundingDetector", sample: DetDataSample) -> Sequence[Prompt]:
    """The sample as the model reads it."""
    arguments = (sample, model.reading, model.tokenizer.count, model.tokenizer.max_tokens)
    if sample.get("class_prompts"):  # a fault of the classes is no fault of this sample
        return split_prompts(*arguments)
    with located(sample_name(sample)):
        return split_prompts(*arguments)


def texts_of(model: "GroundingDetector", sample: DetDataSample) -> list[str]:
    """What the network is asked for a sample."""
    return [row.text for row in rows_of(model, sample)] if sample.get("class_prompts") else model.queries(sample)


def training_rows(model: "GroundingDetector", samples: Sequence[DetDataSample]) -> list[DetDataSample]:
    """A sample for each text of a batch, with that text, its phrases and their boxes."""
    return [_row_sample(sample, row) for sample in samples for row in rows_of(model, sample)]


def _row_sample(sample: DetDataSample, row: Prompt) -> DetDataSample:
    if row.text == sample.text and len(row.phrases) == len(given_phrases(sample)):
        return sample
    part, labels, types = DetDataSample(), list(row.phrases), sample.get("phrase_types")
    own = {
        "text": row.text,
        "tokens_positive": list(row.phrases.values()),
        "phrase_types": types and [types[label] for label in labels],
    }
    for name, value in (dict(sample.metainfo_items()) | own).items():  # `set_metainfo` would make deep copies
        part.set_field(value, name, field_type="metainfo")
    if "stored_features" in sample:
        part.stored_features = sample.stored_features
    if "labels" in sample.get("gt_instances", ()):
        truth = sample.gt_instances
        kept, places = (truth.labels[:, None] == truth.labels.new_tensor(labels)).nonzero().unbind(1)
        part.gt_instances = InstanceData(bboxes=truth.bboxes[kept], labels=places)
    return part


def candidate_boxes(sample: DetDataSample) -> Tensor:
    """The sample's `candidates` that show in the image, from its own pixels to fractions of the network's input."""
    corners = torch.tensor(sample.get("candidates", ()), dtype=torch.float32).reshape(-1, 2, 2)
    if len(corners):
        scale, offset = torch.tensor(sample.get("scale_factor", (1, 1))), torch.tensor(sample.get("pad_offset", (0, 0)))
        corners = ((corners * scale + offset) / torch.tensor(sample.img_shape[1::-1])).clamp(0, 1).float()
    return corners[(corners[:, 1] > corners[:, 0]).all(1)].flatten(1)


def restore_boxes(boxes: Tensor, sample: DetDataSample) -> Tensor:
    """Map xyxy boxes from the network's input to the original image, and clip them to it.

    The test pipeline is taken to have scaled by `scale_factor` (x, y) and then shifted by `pad_offset` (left, top).
    """
    offset = boxes.new_tensor(sample.get("pad_offset", (0, 0))).repeat(2)
    scale = boxes.new_tensor(sample.get("scale_factor", (1, 1))).repeat(2)
    height, width = sample.get("ori_shape", sample.img_shape)[:2]
    return ((boxes - offset) / scale).clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))
