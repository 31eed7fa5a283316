"""What the image and text encoders from the Hugging Face hub share."""

from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch
import transformers
from mmengine.model import BaseModule
from torch import nn
from transformers import AutoConfig, AutoModel, PretrainedConfig
from transformers.utils import logging

from mmground.compat import custom_kernels
from mmground.errors import GroundingError, counted, first_line
from mmground.models import hub
from mmground.models.lora import add_adapters, store_only_adapters

# The parts of a tower that only its pooled output needs. They get no gradient, which would stop distributed training.
_ONLY_POOLING = {
    "clip_vision_model": "post_layernorm",
    **{f"{family}_{side}_model": "head" for family in ("siglip", "siglip2") for side in ("text", "vision")},
}


class HFEncoder(BaseModule):
    """A transformers model, held as `model`, whose weights are in place once it is built.

    Args:
        name: A model on the hub, or a folder. Without one, `config` describes a new model.
        config: Overrides of the model's configuration; without `name` it needs a `model_type`.
        pretrained: False builds the named architecture with random weights.
        frozen: The encoder gets no gradient and stays in evaluation mode.
        with_cp: Recompute activations in the backward pass, to save memory.
        revision: A commit on the hub. The default is the one in `hub.PINNED`, or else the cached one or the latest.
        lora: Train only low-rank adapters, with peft's `r`, `lora_alpha`, `lora_dropout`, `target_modules` (by default
            every linear layer), `use_rslora` and `use_dora`. The state dict then leaves out the pretrained weights.
    """

    auto_class: Any = AutoModel
    tower = ""  # its name in a model of two towers
    tower_classes: ClassVar[dict[str, str]] = {}  # by `model_type`, transformers' class of the needed part alone

    def __init__(
        self,
        name: str | None,
        config: dict[str, Any] | None,
        pretrained: bool,
        frozen: bool,
        with_cp: bool,
        revision: str | None = None,
        lora: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if frozen and lora is not None:
            raise GroundingError(f"{type(self).__name__}: `lora` trains adapters in the encoder, so set frozen=False")
        self.name, self.revision = name, revision or hub.PINNED.get(name or "")
        self.pretrained = pretrained and name is not None
        self.frozen = frozen
        try:
            model = self._build(dict(config or {}))
        except OSError as error:
            raise GroundingError(f"{name}: cannot load the encoder: {error}") from error
        if type(getattr(model, "pooler", None)).__name__.endswith("Pooler"):
            model.pooler = None  # never read, and a parameter without a gradient stops distributed training
        if with_cp and not frozen:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        # transformers 4 wraps a tower, and 5 does not. Without the wrapper, a checkpoint fits both.
        self.model = getattr(model, self.tower, model).requires_grad_(not frozen)
        if lora is not None:
            if self.pretrained:
                store_only_adapters(self, self.checksum())
            add_adapters(self.model, lora)
        if unused := getattr(self.model, _ONLY_POOLING.get(self.model.config.model_type, ""), None):
            unused.requires_grad_(False)
        self.train()

    def _build(self, overrides: dict[str, Any]) -> Any:
        folder = None if self.name is None else hub.folder(self.name, self.revision)
        settings = overrides if folder is None else PretrainedConfig.get_config_dict(folder)[0]
        if folder is None and "model_type" not in settings:
            raise GroundingError(f"{type(self).__name__} needs a `name`, or a `config` with a `model_type`")
        family = str(settings.get("model_type")).removesuffix(f"_{self.tower}")
        part = getattr(transformers, self.tower_classes.get(family, ""), None)
        kind, config_class = (part, part.config_class) if part else (self.auto_class, AutoConfig)
        if self.pretrained:
            return load_pretrained(kind, str(self.name), self.revision, overrides, config_class)
        if folder is not None:
            config = _read_config(config_class, folder, overrides)
        elif part:
            config = config_class(**{key: value for key, value in overrides.items() if key != "model_type"})
        else:
            config = AutoConfig.for_model(**overrides)
        return part._from_config(config) if part else kind.from_config(config, trust_remote_code=False)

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


def load_pretrained(
    kind: Any, name: str, revision: str | None, overrides: dict[str, Any] | None = None, config_class: Any = AutoConfig
) -> Any:
    """A transformers model of the class `kind` in float32, with every weight from the hub or a folder."""
    folder = hub.folder(name, revision, hub.WEIGHTS)
    config = _read_config(config_class, folder, overrides or {})
    with (
        custom_kernels.declined(config.model_type) as options,
        mock.patch.object(logging, "_tqdm_active", False),
        _silenced("modeling_utils"),  # it would list every weight of the other tower
    ):
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "trust_remote_code": False}
        model, report = kind.from_pretrained(folder, config=config, **options)
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        keys = counted(len(missing), "key")
        raise GroundingError(f"{name}: the pretrained weights lack {keys}, such as {missing[0]}")
    if report["mismatched_keys"]:
        raise GroundingError(f"{name}: the pretrained weights do not fit `config`: {min(report['mismatched_keys'])}")
    return model.float()


def _silenced(module: str) -> Any:
    return mock.patch.object(logging.get_logger(f"transformers.{module}"), "disabled", True)


def _read_config(config_class: Any, folder: Path, overrides: dict[str, Any]) -> Any:
    try:
        with _silenced("configuration_utils"):  # it warns of unused settings, such as SigLIP's token ids
            return config_class.from_pretrained(folder, **{**overrides, "trust_remote_code": False})
    except ValueError as error:  # a kind of model that transformers does not know, or that brings its own code
        raise GroundingError(f"{folder}: transformers has no code for this model: {first_line(error)}") from None


def frozen_encoders(model: nn.Module) -> dict[str, HFEncoder]:
    """The encoders whose weights stay those that they were built with, by their place in the model."""
    parts = model.named_modules()
    return {name: part for name, part in parts if isinstance(part, HFEncoder) and part.pretrained and part.frozen}
