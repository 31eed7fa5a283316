"""A demo model with random weights labels blocks of colour: the files matter here, and not the boxes."""

import numpy as np
import pytest
from PIL import Image

from mmground import config_path


@pytest.fixture
def quick_runner(monkeypatch):
    from mmengine.config import Config

    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")  # yapf takes longer than these runs


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Made by `mmground pack`, and then moved away from its config and checkpoint."""
    import torch

    from mmground.toolkit.cli import main
    from mmground.toolkit.model_zoo.loading import build_model, load_config

    home = tmp_path_factory.mktemp("packed")
    torch.manual_seed(0)
    model = build_model(load_config(config_path("dq-detr_shapes")))
    torch.save(
        {
            key: value + 0.05 * torch.randn_like(value) if value.dim() > 1 else value
            for key, value in model.state_dict().items()
        },
        home / "w.pth",
    )
    classes = ["--classes", "circle", "红 <sq&uare>=red square", "no", "--threshold", "0"]
    assert main(["pack", "dq-detr_shapes", str(home / "w.pth"), "--out", str(home / "first"), *classes]) == 0
    (home / "w.pth").unlink()
    return (home / "first").rename(home / "moved")


@pytest.fixture(scope="session")
def blocks():
    def make(seed, size=(90, 60)):
        colours = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), dtype=np.uint8)
        return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)

    return make


@pytest.fixture(scope="session")
def boxes_of():
    """A data set as sorted (width, height, class, x1, y1, x2, y2), whatever its images are called."""
    from mmground.formats import read_records
    from mmground.spans import phrase_text
    from mmground.utils.images import image_size

    def read(*arguments):
        rows = [
            (
                *image_size(r["img_path"]),
                phrase_text(r["text"], r["tokens_positive"][item["bbox_label"]]),
                *item["bbox"],
            )
            for r in read_records(*arguments)
            for item in r["instances"]
        ]
        return sorted(rows)

    return read


@pytest.fixture(scope="session")
def assert_same():
    """Each box has a partner of its image's size and its class, within so many pixels."""
    from scipy.optimize import linear_sum_assignment

    def check(found, wanted, pixels):
        assert sorted(row[:3] for row in found) == sorted(row[:3] for row in wanted)
        apart = np.array(
            [[np.abs(np.subtract(a[3:], b[3:])).max() + 1e6 * (a[:3] != b[:3]) for b in wanted] for a in found]
        )
        assert not (apart > pixels)[linear_sum_assignment(apart > pixels)].any()

    return check
