"""The config that trains a base model further on a user's data."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmground.errors import GroundingError
from mmground.models import GroundingDetector
from mmground.models.pretrained import frozen_encoders
from mmground.toolkit.finetune.data import Splits
from mmground.utils.configs import image_transforms

_KEPT = (
    "class_thresholds",
    "custom_imports",
    "default_scope",
    "export_weights_apart",
    "model",
    "nms_thresholds",
    "score_threshold",
    "visualizer",
    "weight_keys",
)
_MOST_EPOCHS, _FEWEST_STEPS, _VALIDATIONS = 50, 500, 8


def leading_metric(model: GroundingDetector, has_classes: bool) -> str:
    """The score that chooses the best epoch."""
    return "bbox/AP50" if has_classes else "CMAP50" if model.reading.finds_phrases else "Acc@0.5"


def make_config(
    model: Any, base: Config, weights: Path, splits: Splits, prompts: Mapping[str, str], folder: Path, cache: Path
) -> Config:
    """The config for the files in `folder`. `set_length` completes it."""
    if not isinstance(model, GroundingDetector) or model.comes_trained:
        name = type(model).__name__
        raise GroundingError(f"{name} cannot be fine-tuned; start from a bundled model or a model folder")
    cfg = Config({key: value for key, value in base.to_dict().items() if key in _KEPT})
    *resizing, pack = (dict(step) for step in image_transforms(base))
    boxes, metric = dict(type="LoadAnnotations"), leading_metric(model, bool(prompts))
    with_area = dict(type="FilterAnnotations", min_gt_bbox_wh=(0.01, 0.01), keep_empty=False)
    sampled = [dict(type="SampleClasses")] if prompts else []
    pipelines = {
        "train": [dict(type="LoadGroundingImage"), *sampled, boxes, *resizing, with_area, pack],
        "val": [dict(type="LoadImageFromFile"), *resizing, boxes, pack],
    }
    for name, pipeline in pipelines.items():
        data = dict(ann_file=str(folder / f"{name}.jsonl"), class_prompts=dict(prompts), test_mode=name == "val")
        sampler = dict(type="ImageGroupSampler", shuffle=name == "train")
        dataset = dict(type="GroundingDataset", **data, pipeline=pipeline)
        cfg[f"{name}_dataloader"] = dict(
            batch_size=4 if prompts else 16, num_workers=0, sampler=sampler, dataset=dataset
        )
    kind = {"bbox/AP50": "BoxAPMetric", "CMAP50": "CMAPMetric", "Acc@0.5": "RefAccuracyMetric"}[metric]
    is_pretrained = len(frozen_encoders(model)) >= 2
    cfg.merge_from_dict(
        dict(
            runner_type="mmdet.GroundingRunner",
            load_from=str(weights),
            work_dir=str(folder),
            class_prompts=dict(prompts) or None,
            feature_cache=dict(root=str(cache), amp=True) if is_pretrained else None,
            test_dataloader=cfg.val_dataloader,
            val_evaluator=[dict(type=kind)],
            test_evaluator=[dict(type=kind)],
            val_cfg=dict(type="ValLoop"),
            test_cfg=dict(type="GroundingTestLoop"),
            train_cfg=dict(type="EpochBasedTrainLoop", max_epochs=1),
            optim_wrapper=dict(
                constructor="GroupOptimWrapperConstructor",
                optimizer=dict(type="MuonAdamW", lr=1.5e-3, weight_decay=0.05)
                if is_pretrained
                else dict(type="AdamW", lr=5e-5),
                paramwise_cfg=dict(decay_vectors=False),
                clip_grad=dict(max_norm=1.0),
            ),
            param_scheduler=dict(type="GroupLR", by_epoch=False, default=dict(warmup=0.03, decay_start=0.3)),
            default_hooks=dict(
                logger=dict(type="LoggerHook", interval=100),
                checkpoint=dict(type="CheckpointHook", max_keep_ckpts=2, save_best=metric, rule="greater"),
                visualization=dict(type="CaptionVisualizationHook"),
            ),
            custom_hooks=[dict(type="TrainedWeightsHook")],
            randomness=dict(seed=0),
        )
    )
    cfg.model.feature_augment = None  # a mirrored object may be another class, or no longer fit its caption
    changes, keys = model.fine_tuning(list(prompts.values()), splits.most_boxes), cfg.get("weight_keys") or {}
    cfg.merge_from_dict(changes.options)
    cfg.weight_keys = {name: [*keys.get(name, ()), *changes.new_weights] for name in ("missing", "unexpected")}
    return cfg


def set_length(cfg: Config, seconds: float, epoch_seconds: float, val_seconds: float, steps_per_epoch: int) -> int:
    """Choose and return the number of epochs: as many as fit the time, but no more than help."""
    fitting = int((seconds - min(_VALIDATIONS * val_seconds, seconds / 4)) / epoch_seconds)
    epochs = max(1, min(fitting, max(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch))))
    interval = math.ceil(epochs / max(1, min(_VALIDATIONS, seconds / 4 / val_seconds)))
    cfg.train_cfg.update(max_epochs=epochs, val_interval=interval)
    cfg.default_hooks.checkpoint.interval = interval
    return epochs
