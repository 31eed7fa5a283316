"""Image backbones from the Hugging Face hub."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmground.errors import GroundingError
from mmground.models.pretrained import HFEncoder

_STEM = ("embedder", "embeddings", "pre_layrnorm")  # the last is CLIP's spelling


@MODELS.register_module()
class HFBackbone(HFEncoder):
    """A transformers vision model as an mmdet backbone.

    Vision transformers (DINOv2, ViT, and the image towers of CLIP, SigLIP and SigLIP 2) give their patch tokens as a
    map, for images of any size. Convolutional models (ResNet, ConvNeXt) give their stages.

    Args:
        name, config, pretrained, frozen, with_cp, revision, lora: As in `HFEncoder`.
        out_indices: Which hidden states to return; -1 is the model's final output.
        norm_eval: Keep the statistics of batch norm fixed in training.
        frozen_stages: As in mmdet: 0 freezes the stem, and n also the first n stages, or layers of a transformer.
    """

    tower = "vision_model"
    tower_classes: ClassVar = {
        "clip": "CLIPVisionModel",
        "siglip": "SiglipVisionModel",
        "siglip2": "Siglip2VisionModel",
    }

    def __init__(
        self,
        name: str | None = None,
        config: dict[str, Any] | None = None,
        pretrained: bool = True,
        frozen: bool = False,
        with_cp: bool = False,
        out_indices: Sequence[int] = (-1,),
        norm_eval: bool = True,
        revision: str | None = None,
        frozen_stages: int = -1,
        lora: dict[str, Any] | None = None,
    ) -> None:
        self.norm_eval = norm_eval
        self.frozen_parts: list[nn.Module] = []
        super().__init__(name, config, pretrained, frozen, with_cp, revision, lora)
        self.out_indices = tuple(out_indices)
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if takes_any_size else {}
        for key, parameter in self.model.named_parameters():
            if key.endswith("mask_token"):  # used in pre-training only
                parameter.requires_grad_(False)
        if frozen_stages >= 0:
            self._freeze(frozen_stages)

    def _freeze(self, count: int) -> None:
        stem = [part for name, part in self.model.named_children() if name in _STEM]
        stages = next((part for part in self.model.modules() if isinstance(part, nn.ModuleList)), ())
        if not stem or count > len(stages):
            raise GroundingError(
                f"HFBackbone: frozen_stages={count} needs a stem and so many stages; this model has {len(stages)}"
            )
        self.frozen_parts = [part.requires_grad_(False) for part in (*stem, *list(stages)[:count])]
        self.train()

    def train(self, mode: bool = True) -> "HFBackbone":
        super().train(mode)
        for part in self.frozen_parts:
            part.eval()
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return an (N, C, H / stride, W / stride) map for each of `out_indices`, from (N, 3, H, W) pixels."""
        takes_patches = self.model.config.model_type == "siglip2_vision_model"
        inputs = self._patches(pixels) if takes_patches else (pixels,)
        output = self.model(*inputs, output_hidden_states=self.out_indices != (-1,), **self._options)
        states = [output.last_hidden_state if i == -1 else output.hidden_states[i] for i in self.out_indices]
        return tuple(state if state.dim() == 4 else self._patch_map(state, pixels) for state in states)

    def _patches(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What SigLIP 2's NaFlex models take: the flattened patches, their mask, and each image's rows and columns."""
        size = self.model.config.patch_size
        grid = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1)
        patches = grid.flatten(3).flatten(1, 2)
        return patches, torch.ones_like(patches[..., 0]).long(), torch.tensor([grid.shape[1:3]] * len(grid))

    def _patch_map(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        height, width = (side // self.model.config.patch_size for side in pixels.shape[-2:])
        patches = tokens[:, -height * width :]  # class and register tokens come first
        return patches.transpose(1, 2).reshape(tokens.shape[0], tokens.shape[2], height, width)
