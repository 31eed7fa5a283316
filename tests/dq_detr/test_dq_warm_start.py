import re
from dataclasses import replace

import pytest
import torch
from huggingface_hub import hf_hub_download
from mmengine.config import Config
from safetensors.torch import load_file, save_file
from transformers import DetrConfig, DetrModel, ResNetConfig

from mmground import GroundingError

SOURCE = "facebook/detr-resnet-50"
# transformers' own ResNet in place of timm's, which would need torchvision.
TO_TRANSFORMERS = (
    (r"model\.conv1\.", "model.embedder.embedder.convolution."),
    (r"model\.bn1\.", "model.embedder.embedder.normalization."),
    (r"model\.layer(\d)\.(\d+)\.", lambda m: f"model.encoder.stages.{int(m[1]) - 1}.layers.{m[2]}."),
    (r"\.conv(\d)\.", lambda m: f".layer.{int(m[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda m: f".layer.{int(m[1]) - 1}.normalization."),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


def published_detr(folder):
    weights = {}
    for key, value in load_file(hf_hub_download(SOURCE, "model.safetensors")).items():
        for pattern, replacement in TO_TRANSFORMERS:
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    backbone = ResNetConfig(out_features=["stage4"])
    config = DetrConfig(backbone_config=backbone, backbone=None, use_timm_backbone=False, use_pretrained_backbone=False)
    model, report = DetrModel.from_pretrained(folder, config=config, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


@torch.no_grad()
def test_without_text_the_warm_start_gives_detrs_image_features(repo, narrow, sample, tmp_path):
    from mmdet.registry import MODELS

    cfg = Config.fromfile(repo / "configs/dq_detr/dq-detr_r50_detr-start_4xb4-24e_flickr30k.py")
    cfg.model.language_model = narrow["language_model"]
    cfg.model.bbox_head.num_layers = 1
    model = MODELS.build(cfg.model)
    model.init_weights()
    model.eval()
    torch.manual_seed(0)
    pixels, samples = torch.randn(1, 3, 128, 192), [sample(shape=(128, 192))]
    texts, _ = model.encode_texts(samples)
    hidden = replace(texts, is_token=torch.zeros_like(texts.is_token))
    ours = model.encoder(model.encode_images(pixels, samples), hidden)[0].maps[0].flatten(2).transpose(1, 2)
    torch.testing.assert_close(ours, published_detr(tmp_path)(pixels).encoder_last_hidden_state, atol=1e-4, rtol=0)


def test_a_model_of_another_shape_is_refused(build):
    with pytest.raises(GroundingError, match=r"backbone\.bn1\.bias does not fit: \(64,\) there, \(8,\)"):
        build({"warm_start": SOURCE}).init_weights()
