"""Low-rank adapters (Hu et al., 2022) in an encoder, through peft."""

from typing import Any

import torch
from torch import Tensor, nn

from mmground.errors import GroundingError, require_extra

# None of these changes a weight of the encoder itself, so a checkpoint can leave those out.
_SETTINGS = ("r", "lora_alpha", "lora_dropout", "target_modules", "use_rslora", "use_dora")


def add_adapters(model: nn.Module, settings: dict[str, Any]) -> None:
    """Freeze the model and add adapters, by default to every linear layer. `settings` are peft's `LoraConfig`'s."""
    if unknown := [key for key in settings if key not in _SETTINGS]:
        raise GroundingError(f"lora takes {', '.join(_SETTINGS)}, not `{unknown[0]}`")
    require_extra("LoRA", "lora", "peft")
    import peft

    names = [name for name, part in model.named_modules() if isinstance(part, nn.Linear)]
    targets = settings.get("target_modules") or names
    for target in [] if isinstance(targets, str) else targets:  # peft is content when any one of them matches
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise GroundingError(f"lora: the encoder has no `{target}`; its linear layers are {known}")
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(**{**settings, "target_modules": targets}), model)
    except (TypeError, ValueError) as error:
        raise GroundingError(f"lora: {error}") from None


def store_only_adapters(encoder: Any, checksum: str) -> None:
    """Have the encoder's state dict hold the `checksum` of its pretrained weights in place of them."""
    encoder.register_buffer("base_checksum", torch.tensor(list(bytes.fromhex(checksum))))
    encoder._register_state_dict_hook(_drop_base)
    encoder._register_load_state_dict_pre_hook(_restore_base, with_module=True)


def _base(encoder: Any, prefix: str) -> dict[str, Tensor]:
    parameters = encoder.named_parameters(remove_duplicate=False)
    return {prefix + key: value for key, value in parameters if ".lora_" not in key}


def _drop_base(encoder: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for key in _base(encoder, prefix):
        if not isinstance(state[key], nn.Parameter):  # with `keep_vars`, a tracer is listing the weights
            del state[key]


def _restore_base(encoder: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if state.get(f"{prefix}base_checksum", encoder.base_checksum).tolist() != encoder.base_checksum.tolist():
        raise GroundingError(
            f"{encoder.name} is not the encoder that these LoRA weights were trained on; "
            "give that one's `name` and `revision` in the config"
        )
    state.update(_base(encoder, prefix) | state)
