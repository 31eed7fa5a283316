"""The demo configs with seeded random weights: nothing is trained or downloaded."""

import pytest

from mmground import config_path


@pytest.fixture(scope="session")
def build():
    """A demo model and its config. No head ignores its input, and no batch norm is the identity."""
    import torch

    from mmground.toolkit.model_zoo.loading import build_model, load_config

    def make(name, options=None):
        cfg = load_config(config_path(f"{name}_shapes"), options)
        torch.manual_seed(0)
        model = build_model(cfg)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.02 * torch.randn_like(parameter)
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.running_mean.normal_(std=0.1)
                    module.running_var.uniform_(0.5, 2)
        return model, cfg

    return make


@pytest.fixture(scope="session")
def paper_switches():
    """Options that make the DQ-DETR demo the paper's architecture, at a small width."""
    head = {"start": None, "attention": None, "refine": None, "num_layers": 2}
    return {
        "model.encoder.update_image": True,
        "model.encoder.text_kernel_size": 0,
        **{f"model.bbox_head.{key}": value for key, value in head.items()},
    }


@pytest.fixture(scope="session")
def batch():
    """Pixels, tokens and each text's image."""
    import torch

    from mmground.models.probes import probe_pixels

    def make(model, seed=5):
        texts = ["the red circle", "two blue squares on the left of a green triangle", "one", "look at the square"]
        return probe_pixels(3, 64, 80, seed), model.language_model.tokenizer(texts), torch.tensor([0, 1, 2, 2])

    return make


@pytest.fixture
def saved(tmp_path):
    """Write a model and its config, and give the command's arguments for them."""
    import torch

    def save(model, cfg):
        cfg.dump(str(tmp_path / "config.py"))
        torch.save({"state_dict": model.state_dict()}, tmp_path / "weights.pth")
        return ["--model", str(tmp_path / "config.py"), "--weights", str(tmp_path / "weights.pth")]

    return save
