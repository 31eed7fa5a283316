"""The demo configs with seeded random weights: nothing is trained or downloaded."""

import numpy as np
import pytest
from PIL import Image

from mmground import config_path

MODELS = ("dq-detr", "resc")


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    """The (config, weights) of each model."""
    import torch

    from mmground.toolkit.model_zoo.loading import build_model, load_config

    files = {}
    for name in MODELS:
        cfg = load_config(config_path(f"{name}_shapes"))
        cfg.score_threshold = 0.0  # random weights reach no other
        config = tmp_path_factory.mktemp("models") / "config.py"  # without bases, which are slow to read
        config.write_text("".join(f"{key} = {value!r}\n" for key, value in cfg.to_dict().items()))
        torch.manual_seed(0)
        model = build_model(cfg)
        with torch.no_grad():
            for parameter in model.parameters():  # heads that start at zero would ignore their input
                parameter += 0.05 * torch.randn_like(parameter)
        weights = config.with_name("weights.pth")
        torch.save({"state_dict": model.state_dict()}, weights)
        files[name] = (str(config), str(weights))
    return files


@pytest.fixture(scope="session")
def model_arguments(model_files):
    return {name: ["--model", config, "--weights", weights] for name, (config, weights) in model_files.items()}


@pytest.fixture(scope="session")
def make_inferencer(model_files):
    """An inferencer with empty caches."""
    from mmground import GroundingInferencer

    def make(name, **options):
        return GroundingInferencer(*model_files[name], device="cpu", **options)

    plain = {name: make(name) for name in MODELS}
    return lambda name, **options: (
        make(name, **options) if options else GroundingInferencer.from_model(plain[name].model, plain[name].cfg)
    )


@pytest.fixture(params=MODELS)
def inferencer(request, make_inferencer):
    return make_inferencer(request.param)


@pytest.fixture(scope="session")
def noise():
    """A seeded RGB image of coloured blocks."""

    def make(seed=0, height=60, width=90):
        blocks = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), dtype=np.uint8)
        return np.array(Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST))

    return make


@pytest.fixture
def photo(tmp_path, noise):
    path = tmp_path / "photo.png"
    Image.fromarray(noise()).save(path)
    return path


@pytest.fixture(scope="session")
def scenes_file(tmp_path_factory):
    """Six scenes with four captions each."""
    from mmground.pictures import scenes

    return scenes.generate(tmp_path_factory.mktemp("scenes"), 6, seed=1)
