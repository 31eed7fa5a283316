"""What the image and text encoders from the Hugging Face hub share."""

from typing import Any
from unittest import mock

import torch
from mmengine.model import BaseModule
from torch import nn
from transformers import AutoConfig, AutoModel
from transformers.utils import logging

from mmground.errors import GroundingError

# The commits that the bundled models were trained with, which are the default for these names.
PINNED = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}


class HFEncoder(BaseModule):
    """A transformers model, held as `model`, whose weights are in place once it is built.

    Args:
        name: A model on the hub, or a folder. Without one, `config` describes a new model.
        config: Overrides of the model's configuration; without `name` it needs a `model_type`.
        pretrained: False builds the named architecture with random weights.
        frozen: The encoder gets no gradient and stays in evaluation mode.
        with_cp: Recompute activations in the backward pass, to save memory.
        revision: A commit on the hub. The default is the one in `PINNED`, or else the latest.
    """

    auto_class: Any = AutoModel

    def __init__(
        self,
        name: str | None,
        config: dict[str, Any] | None,
        pretrained: bool,
        frozen: bool,
        with_cp: bool,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        overrides, revision = dict(config or {}), revision or PINNED.get(name or "")
        try:
            if name is None:
                if "model_type" not in overrides:
                    raise GroundingError(f"{type(self).__name__} needs a `name`, or a `config` with a `model_type`")
                self.model = self.auto_class.from_config(AutoConfig.for_model(**overrides))
            elif pretrained:
                self.model = _load_pretrained(self.auto_class, name, overrides, revision)
            else:
                self.model = self.auto_class.from_config(
                    AutoConfig.from_pretrained(name, revision=revision, **overrides)
                )
        except OSError as error:
            raise GroundingError(f"{name}: cannot load the encoder: {error}") from error
        if type(getattr(self.model, "pooler", None)).__name__.endswith("Pooler"):
            self.model.pooler = None  # never read, and a parameter without a gradient stops distributed training
        self.name, self.revision = name, revision
        self.pretrained = pretrained and name is not None
        self.frozen = frozen
        self.model.requires_grad_(not frozen)
        if with_cp and not frozen:
            self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        self.train()

    def checksum(self) -> str:
        """Changes with any bit of a weight, but not with their names or order as transformers has them."""
        total = sum(
            int(p.detach().float().reshape(-1).view(torch.int32).sum(dtype=torch.int64)) for p in self.parameters()
        )
        return f"{total % 2**64:016x}"

    def init_weights(self) -> None:
        """Keep the weights: mmengine would have the transformers model draw new ones."""
        self._is_init = True

    def train(self, mode: bool = True) -> "HFEncoder":
        super().train(mode)
        self.model.train(mode and not self.frozen)
        return self


def _load_pretrained(kind: Any, name: str, overrides: dict[str, Any], revision: str | None) -> Any:
    config = AutoConfig.from_pretrained(name, revision=revision, **overrides)
    # transformers' own switch for its bar over the tensors would hide a download's progress too.
    with mock.patch.object(logging, "_tqdm_active", False):
        model, report = kind.from_pretrained(name, config=config, revision=revision, output_loading_info=True)
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise GroundingError(f"{name}: the pretrained weights lack {len(missing)} keys, such as {missing[0]}")
    return model.float()


def frozen_encoders(model: nn.Module) -> dict[str, HFEncoder]:
    """The encoders whose weights stay those that they were built with, by their place in the model."""
    parts = model.named_modules()
    return {name: part for name, part in parts if isinstance(part, HFEncoder) and part.pretrained and part.frozen}
