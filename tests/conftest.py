import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def no_closed_log_files():
    """mmengine's loggers are global, and `init_weights` writes to the file of the last one, even of a finished run."""
    if logging := sys.modules.get("mmengine.logging"):
        for logger in logging.MMLogger._instance_dict.values():
            logger.handlers = [handler for handler in logger.handlers if getattr(handler, "stream", True) is not None]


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
