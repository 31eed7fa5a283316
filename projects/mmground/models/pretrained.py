"""What the image and text encoders from the Hugging Face hub share."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch
from mmengine.model import BaseModule
from torch import nn
from transformers import AutoConfig, AutoModel
from transformers.utils import logging

from mmground.compat import custom_kernels
from mmground.errors import GroundingError, counted
from mmground.models import hub


class HFEncoder(BaseModule):
    """A transformers model, held as `model`, whose weights are in place once it is built.

    Args:
        name: A model on the hub, or a folder. Without one, `config` describes a new model.
        config: Overrides of the model's configuration; without `name` it needs a `model_type`.
        pretrained: False builds the named architecture with random weights.
        frozen: The encoder gets no gradient and stays in evaluation mode.
        with_cp: Recompute activations in the backward pass, to save memory.
        revision: A commit on the hub. The default is the one in `hub.PINNED`, or else the cached one or the latest.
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
        overrides, revision = dict(config or {}), revision or hub.PINNED.get(name or "")
        try:
            if name is None:
                if "model_type" not in overrides:
                    raise GroundingError(f"{type(self).__name__} needs a `name`, or a `config` with a `model_type`")
                self.model = self.auto_class.from_config(AutoConfig.for_model(**overrides), trust_remote_code=False)
            elif pretrained:
                self.model = load_pretrained(self.auto_class, name, revision, overrides)
            else:
                named = _read_config(hub.folder(name, revision), overrides)
                self.model = self.auto_class.from_config(named, trust_remote_code=False)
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
        bits = (parameter.detach().float().reshape(-1).view(torch.int32) for parameter in self.parameters())
        total = sum(int(values.sum(dtype=torch.int64)) for values in bits)
        return f"{total % 2**64:016x}"

    def init_weights(self) -> None:
        """Keep the weights: mmengine would have the transformers model draw new ones."""
        self._is_init = True

    def train(self, mode: bool = True) -> "HFEncoder":
        super().train(mode)
        self.model.train(mode and not self.frozen)
        return self


def load_pretrained(kind: Any, name: str, revision: str | None, overrides: dict[str, Any] | None = None) -> Any:
    """A transformers model of the auto class `kind` in float32, with every weight from the hub or a folder."""
    folder = hub.folder(name, revision, hub.WEIGHTS)
    config = _read_config(folder, overrides or {})
    with custom_kernels.declined(config.model_type) as options, mock.patch.object(logging, "_tqdm_active", False):
        model, report = kind.from_pretrained(
            folder, config=config, output_loading_info=True, trust_remote_code=False, **options
        )
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        keys = counted(len(missing), "key")
        raise GroundingError(f"{name}: the pretrained weights lack {keys}, such as {missing[0]}")
    return model.float()


def _read_config(folder: Path, overrides: dict[str, Any]) -> Any:
    try:
        # It warns of settings that a model's authors left unused, such as SigLIP's token ids.
        with mock.patch.object(logging.get_logger("transformers.configuration_utils"), "disabled", True):
            return AutoConfig.from_pretrained(folder, **{**overrides, "trust_remote_code": False})
    except ValueError as error:  # a kind of model that transformers does not know, or that brings its own code
        cause = str(error).partition("\n")[0]
        raise GroundingError(f"{folder}: transformers has no code for this model: {cause}") from None


def frozen_encoders(model: nn.Module) -> dict[str, HFEncoder]:
    """The encoders whose weights stay those that they were built with, by their place in the model."""
    parts = model.named_modules()
    return {name: part for name, part in parts if isinstance(part, HFEncoder) and part.pretrained and part.frozen}
