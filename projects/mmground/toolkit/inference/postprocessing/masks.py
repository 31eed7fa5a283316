"""A mask for each box, from SAM 2 (Ravi et al., 2024). This is the one step that needs torch."""

import logging
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from scipy.ndimage import gaussian_filter

from mmground.errors import GroundingError
from mmground.formats import rle
from mmground.formats.predictions import to_array
from mmground.formats.records import rows_by_key
from mmground.models.pretrained import load_pretrained
from mmground.scoring.boxes import box_iou
from mmground.toolkit.inference.postprocessing.tile_merger import window_of, windows
from mmground.utils.hardware import has_native_bf16

MASK_MODEL = "facebook/sam2.1-hiera-tiny"
_REVISION = "de431c4043854a71d8101e17995dfe596bf101a5"
SIZE = 640  # SAM 2's own 1,024 pixels take three times as long
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_VIDEO_SETTINGS = "transformers.models.sam2_video.configuration_sam2_video"  # it warns of parts that are not loaded
_BOXES_AT_ONCE = 4
_SAME_BOX_IOU = 0.95
_BLUR, _LEAST_LOGIT = 0.7, -1.0  # against the pinholes and frayed edges that the smaller size brings
_MARGIN = 0.1  # of a box's sides: how far its mask may reach past it


class Masker:
    """`Masker()(rgb, boxes)` gives each box's mask as COCO's compressed RLE. The image is encoded once for all.

    Args:
        model: A SAM 2 model on the Hugging Face hub, or its folder.
        size: The side to which an image is scaled, a multiple of 32.
        fast: Compute in bfloat16 where the device can.
    """

    def __init__(
        self, model: str = MASK_MODEL, device: str | torch.device = "cpu", size: int = SIZE, fast: bool = False
    ) -> None:
        if not hasattr(transformers, "Sam2Model"):
            raise GroundingError('masks need the `masks` extra: pip install "transformers>=4.56"')
        sizes = {
            "prompt_encoder_config": {"image_size": size},
            "vision_config": {"backbone_feature_sizes": [[size // stride] * 2 for stride in (4, 8, 16)]},
        }
        revision = _REVISION if model == MASK_MODEL else None
        with mock.patch.object(logging.getLogger(_VIDEO_SETTINGS), "disabled", True):
            self.network = load_pretrained(transformers.Sam2Model, model, revision, sizes)
        self.network.to(device).eval()
        self.size, self.device = size, torch.device(device)
        self._in_bf16 = fast and has_native_bf16(device)
        self._last: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    @torch.no_grad()
    def __call__(self, rgb: np.ndarray, boxes: Any, window: tuple[int, int, int, int] | None = None) -> list[rle.Rle]:
        """The masks of (N, 4) xyxy boxes, in the pixels of an (H, W, 3) uint8 image.

        With a `window`, as xyxy, only that part of the image is looked at, which gives small objects finer masks.
        """
        boxes, (height, width) = to_array(boxes).reshape(-1, 4), rgb.shape[:2]
        if not len(boxes):
            return []
        left, top, right, bottom = window or (0, 0, width, height)
        extent = np.array([right - left, bottom - top])
        corners = (boxes.reshape(-1, 2, 2) - (left, top)).clip(0, extent)
        prompts = torch.tensor(corners / extent * self.size, dtype=torch.float32, device=self.device).reshape(1, -1, 4)
        image, masks = self._encoded(self._pixels(rgb[top:bottom, left:right])), list[rle.Rle]()
        for part in prompts.split(_BOXES_AT_ONCE, 1):
            found = self.network(image_embeddings=image, input_boxes=part, multimask_output=False).pred_masks
            for logits in found[0, :, 0].cpu().numpy():
                patch = _patch(gaussian_filter(logits, _BLUR), corners[len(masks)], extent)
                masks.append(rle.encode(patch._replace(left=patch.left + left, top=patch.top + top), height, width))
        return masks

    def in_tiles(self, rgb: np.ndarray, boxes: Any, side: int) -> list[rle.Rle]:
        """The masks of boxes that were found with tiles of this side, or with 0 in the whole image.

        Each is looked for in a tile that holds it. Boxes that are all but equal, as of two classes, share a mask.
        """
        boxes, parts = to_array(boxes).reshape(-1, 4), windows(rgb.shape[1], rgb.shape[0], side)
        first = np.arange(len(boxes))
        for row in range(len(boxes)):
            is_same = (box_iou(boxes[row, None], boxes[:row])[0] >= _SAME_BOX_IOU) & (first[:row] == np.arange(row))
            first[row] = is_same.argmax() if is_same.any() else row
        unique, masks = np.unique(first), dict[int, rle.Rle]()
        for window, places in rows_by_key(window_of(box, parts) for box in boxes[unique]).items():
            masks.update(zip(unique[places].tolist(), self(rgb, boxes[unique[places]], window), strict=True))
        return [masks[row] for row in first.tolist()]

    def _encoded(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """The last image is remembered, for its next text."""
        if self._last is None or not torch.equal(self._last[0], pixels):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self._in_bf16):
                self._last = pixels, [level.float() for level in self.network.get_image_embeddings(pixels)]
        return self._last[1]

    def _pixels(self, rgb: np.ndarray) -> torch.Tensor:
        scaled = np.array(Image.fromarray(rgb).resize((self.size, self.size), Image.Resampling.BILINEAR))
        return torch.from_numpy((scaled - _MEAN) / _STD).float().permute(2, 0, 1)[None].contiguous().to(self.device)


def _patch(logits: np.ndarray, corners: np.ndarray, extent: np.ndarray) -> rle.Patch:
    """The mask around a (2, 2) box, from logits that cover all of the (width, height). No mask is left empty."""
    reach = _MARGIN * (corners[1] - corners[0]) + 1
    first = np.floor(corners[0] - reach).clip(0, extent - 1).astype(int)
    last = np.ceil(corners[1] + reach).clip(first + 1, extent).astype(int)
    source = (np.stack([first, last]) / extent * logits.shape[::-1]).ravel().tolist()
    values = np.asarray(Image.fromarray(logits).resize((last - first).tolist(), Image.Resampling.BILINEAR, source))
    if not (is_inside := values > _LEAST_LOGIT).any():
        (left, top), (right, bottom) = np.minimum(corners - first, last - first - 1).astype(int)
        is_inside[top : max(bottom, top + 1), left : max(right, left + 1)] = True
    return rle.Patch(is_inside, *first.tolist())
