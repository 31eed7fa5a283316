import os
import sys
from collections import OrderedDict
from pathlib import Path

import pytest

pytest_plugins = [
    "support.colours",
    "support.folders",
    "support.inference",
    "support.labelling",
    "support.networks",
    "support.small_encoders",
]


@pytest.fixture(autouse=True)
def own_loggers(monkeypatch):
    """mmengine's loggers are global, and keep the captured stream and the log file of the test that made them."""
    if logging := sys.modules.get("mmengine.logging"):
        monkeypatch.setattr(logging.MMLogger, "_instance_dict", OrderedDict())


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MMGROUND_CACHE", str(folder))
    return folder / "fast"


@pytest.fixture(scope="session")
def open_model():
    """The inferencer of dq-detr-open, whose frozen parts come from the Hugging Face hub."""
    from mmground import GroundingInferencer

    return GroundingInferencer("dq-detr-open", device="cpu")


@pytest.fixture(scope="session")
def repo():
    """The root of the checkout."""
    return Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data; docs/contributing.md describes its layout."""
    folder = os.environ.get("MMGROUND_TEST_DATA")
    if not folder:
        pytest.skip("set MMGROUND_TEST_DATA to run the tests on real data")
    return Path(folder).resolve()
