"""From a backbone's maps to the visual feature v(0) of section 3.3."""

from collections.abc import Sequence

import torch
from mmdet.models.necks import YOLOV3Neck
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmground.errors import GroundingError
from resc.layers import conv_block

_YOLO_STRIDES = (32, 16, 8)  # in the order in which the neck computes them
_YOLO_CHANNELS = (1024, 512, 256)


@MODELS.register_module()
class ReSCNeck(nn.Module):
    """Map the last output of any backbone to the rounds' width: 1x1 convolution, norm and ReLU.

    Args:
        in_channels, out_channels: The widths of the backbone's map and of the rounds.
        norm: The type of the norm layer, or None.
        l2_normalize: Give each cell unit length, as the authors' code does.
        stride: Merge so many cells along each axis into one, which makes the rounds cheaper and coarser.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        norm: str | None = "BN",
        l2_normalize: bool = True,
        stride: int = 1,
    ) -> None:
        super().__init__()
        self.projection = conv_block(in_channels, out_channels, norm=norm)
        self.merge = nn.Conv2d(out_channels, out_channels, stride, stride) if stride > 1 else nn.Identity()
        self.l2_normalize = l2_normalize

    def project(self, maps: Sequence[Tensor]) -> Tensor:
        return self.merge(self.projection(maps[-1]))

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor]:
        """Return one (N, out_channels, H / stride, W / stride) map, from the last of the backbone's `maps`."""
        visual = self.project(maps)
        return (F.normalize(visual, dim=1) if self.l2_normalize else visual,)


@MODELS.register_module()
class YOLOV3TapNeck(YOLOV3Neck):
    """YOLOv3's neck as the paper uses it: read at each block's fourth convolution, and mapped to the rounds' width.

    Strides 8, 16 and 32 are Darknet's layers 102 (ReSC-Base), 90 (ReSC-Large) and 78. Layers past the finest tap are
    not built; the others keep the names of mmdet's `YOLOV3Neck`, so that its checkpoints load.

    Args:
        strides: Which maps to return, finest first.
        out_channels, l2_normalize: As in `ReSCNeck`.
    """

    def __init__(self, strides: Sequence[int] = (8,), out_channels: int = 512, l2_normalize: bool = True) -> None:
        if not strides or list(strides) != sorted(set(strides) & set(_YOLO_STRIDES)):
            raise GroundingError(f"YOLOV3TapNeck: strides are some of 8, 16 and 32 in that order, not {strides}")
        depth = _YOLO_STRIDES.index(strides[0]) + 1
        channels = _YOLO_CHANNELS[:depth]
        super().__init__(depth, list(channels), [count // 2 for count in channels])
        del getattr(self, f"detect{depth}").conv5
        self.levels = [_YOLO_STRIDES.index(stride) for stride in strides]
        self.mapping = nn.ModuleList(
            ReSCNeck(channels[level], out_channels, l2_normalize=l2_normalize) for level in self.levels
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return a map for each of `strides`, from Darknet's outputs. Both go from the finest to the coarsest."""
        taps: list[Tensor] = []
        for level in range(self.num_scales):
            features = maps[-1 - level]
            if taps:
                coarse = getattr(self, f"conv{level}")(getattr(self, f"detect{level}").conv5(taps[-1]))
                features = torch.cat([F.interpolate(coarse, size=features.shape[-2:]), features], 1)
            block = getattr(self, f"detect{level + 1}")
            taps.append(block.conv4(block.conv3(block.conv2(block.conv1(features)))))
        return tuple(mapping([taps[level]])[0] for mapping, level in zip(self.mapping, self.levels, strict=True))
