"""Pictures of samples as a config's pipeline hands them to the model."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import Compose

from mmground.datasets.grounding import with_grounding_loader
from mmground.errors import GroundingError
from mmground.formats import Record
from mmground.models.samples import input_boxes
from mmground.spans import given_phrases
from mmground.toolkit.model_zoo.loading import PathLike, config_scope, load_config
from mmground.utils.configs import innermost_dataset, step_name
from mmground.visualization.panels import draw_panels, truth_panel


class PipelinePreview:
    """Draws a record after the pipeline of a config's `loader`: "train", "val" or "test"."""

    def __init__(
        self, config: PathLike, loader: str, cfg_options: Mapping[str, Any], seed: int = 0, trust: bool = False
    ) -> None:
        cfg = load_config(config, cfg_options, trust, for_training=True)
        steps = innermost_dataset(cfg, f"{loader}_dataloader").get("pipeline")
        names = [step_name(step) for step in steps or ()]
        if "LoadAnnotations" not in names:
            raise GroundingError(f"{config}: `{loader}_dataloader` has no pipeline with `LoadAnnotations`")
        self._boxes_are_unmoved = names[-2] == "LoadAnnotations"  # it comes after the geometry, as at test time
        with config_scope(cfg):
            self._pipeline = Compose(with_grounding_loader(steps))
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def __call__(self, record: Record) -> np.ndarray | None:
        """The picture, or None where the pipeline drops the sample."""
        packed = self._pipeline(record)
        if packed is None:
            return None
        sample = packed["data_samples"]
        if self._boxes_are_unmoved:
            sample.gt_instances.bboxes = input_boxes(get_box_tensor(sample.gt_instances.bboxes), sample)
        rgb = packed["inputs"].flip(0).permute(1, 2, 0).numpy().clip(0, 255).astype(np.uint8)
        truth, phrases = sample.gt_instances, given_phrases(sample) or [[(0, len(sample.text))]]
        return draw_panels(rgb, sample.text, [truth_panel(truth.bboxes, truth.labels.tolist(), phrases)])
