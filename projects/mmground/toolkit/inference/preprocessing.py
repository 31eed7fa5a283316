"""A config's test-time preprocessing, for images that belong to no data set."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.dataset import Compose

from mmground.engine.inference_cache import PreparedImage
from mmground.errors import GroundingError, ImageError, is_out_of_memory
from mmground.utils.configs import config_scope, image_transforms, step_name

_LARGE = 1280


def set_input_size(cfg: Config, size: int | None) -> None:
    """Make the test pipeline scale an image's long side to `size`, and the other side in proportion."""
    if size is None:
        return
    name, steps = cfg.filename or "the config", image_transforms(cfg)
    resizes = [step for step in steps if step_name(step) in ("ResizeToGrid", "Resize")]
    if len(resizes) != 1 or not (usual := resizes[0].get("long_side") or np.max(resizes[0].get("scale") or 0)):
        raise GroundingError(f"{name}: this model has one input size; only `Resize` and `ResizeToGrid` take another")
    resize, step = resizes[0], resizes[0].get("step", 32)
    if not isinstance(size, int) or size % step or not 0 < size <= usual:
        raise GroundingError(f"the size must be a multiple of {step} up to this model's {usual}, not {size!r}")
    if step_name(resize) == "Resize":
        resize["scale"] = tuple(round(side * size / int(usual)) for side in np.resize(resize["scale"], 2).tolist())
    else:
        resize.update(long_side=size, min_short_side=step * max(1, resize["min_short_side"] * size // usual // step))


@contextmanager
def _explained(name: str, shape: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise GroundingError(f"the test pipeline reads {error}, but in inference it gets only the image") from error
    except (ValueError, cv2.error) as error:  # such as a side that a resize rounds to nothing
        cause = "out of memory" if is_out_of_memory(error) else str(error).strip()
        raise ImageError(f"{name}: the test pipeline cannot take {shape[1]}x{shape[0]}: {cause}") from error


class ImagePreprocessor:
    """The test pipeline and the model's data preprocessor. It never sees a caption, so one result serves them all."""

    def __init__(self, cfg: Config, model: Any) -> None:
        with config_scope(cfg):
            self.pipeline = Compose(image_transforms(cfg))
        self._first_steps = Compose(self.pipeline.transforms[:-1])
        self.data_preprocessor = model.data_preprocessor

    def __call__(self, rgb: np.ndarray, name: str = "the image") -> PreparedImage:
        """Prepare an (H, W, 3) uint8 array. `name` is for messages."""
        return self.finished(self.begun(rgb, name), name)

    def begun(self, rgb: np.ndarray, name: str) -> dict[str, Any]:
        """The steps before the last, which packs the image as a tensor. Several threads may call this."""
        shape = rgb.shape[:2]
        with _explained(name, shape):
            results = {"img": cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), "img_shape": shape, "ori_shape": shape}
            return self._first_steps(results)

    def finished(self, begun: dict[str, Any], name: str) -> PreparedImage:
        with _explained(name, begun["ori_shape"]):
            packed = self.pipeline.transforms[-1](begun)
        batch = self.data_preprocessor({"inputs": [packed["inputs"]], "data_samples": [packed["data_samples"]]}, False)
        sample: DetDataSample = batch["data_samples"][0]
        height, width = sample.img_shape[:2]
        metainfo = {**sample.metainfo, "batch_input_shape": (height, width), "pad_shape": (height, width)}
        return PreparedImage(batch["inputs"][..., :height, :width], metainfo)

    def input_side(self) -> int:
        """The side to which a large square image is scaled."""
        return max(self(np.zeros((_LARGE, _LARGE, 3), np.uint8)).pixels.shape[2:])
