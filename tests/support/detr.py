"""facebook/detr-resnet-50 in transformers' own code. Its backbone's keys are timm's, which needs torchvision."""

import json
import re
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

from mmground.models import hub

RENAMES = (
    (r"layer(\d)\.(\d)\.", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers.{match[2]}."),
    (r"model\.conv1\.", "model.embedder.embedder.convolution."),
    (r"model\.bn1\.", "model.embedder.embedder.normalization."),
    (r"\.conv(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.normalization."),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


def real_detr():
    source = hub.folder("facebook/detr-resnet-50", None, hub.WEIGHTS)
    state, labels = (
        load_file(source / "model.safetensors"),
        json.loads((source / "config.json").read_text())["id2label"],
    )
    for pattern, replacement in RENAMES:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    backbone = ResNetConfig(out_features=["stage4"])
    config = DetrConfig(
        use_timm_backbone=False, backbone=None, use_pretrained_backbone=False, backbone_config=backbone, id2label=labels
    )
    with tempfile.TemporaryDirectory() as folder:
        save_file(state, Path(folder, "model.safetensors"), {"format": "pt"})
        model, report = DetrForObjectDetection.from_pretrained(folder, config=config, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()
