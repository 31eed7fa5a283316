"""Reading weights without running code, and loading them only where they fit."""

import hashlib
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.model import is_model_wrapper
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from mmground.compat import old_loader, safe_globals
from mmground.errors import GroundingError, first_line


def read_checkpoint(path: str | os.PathLike[str], keys: Sequence[str] = ("state_dict",)) -> dict[str, Any]:
    """Read a .pth or .safetensors file onto the CPU, as a dict whose `state_dict` holds the weights.

    A file that holds anything but tensors, plain data and mmengine's logs is refused. The weights are those under the
    first of `keys` that has some, or else the whole file.
    """
    if not Path(path).is_file():
        raise GroundingError(f"{path}: the weights file does not exist")
    try:
        content = _read(path)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a `{named[1]}` object, and loading that could run code" if named else "not a checkpoint"
        raise GroundingError(f"{path}: cannot read the weights: {cause}") from None
    except Exception as error:  # a damaged file fails in the zip, pickle or storage layer, each with its own types
        cause = f"the file may be damaged or cut short: {first_line(error).partition('. ')[0]}"
        raise GroundingError(f"{path}: cannot read the weights; {cause}") from None
    key = next((key for key in keys if isinstance(content, dict) and content.get(key) is not None), None)
    checkpoint = {"state_dict": content} if key is None else {**content, "state_dict": content[key]}
    state = checkpoint["state_dict"]
    if not (isinstance(state, dict) and state and all(isinstance(value, Tensor) for value in state.values())):
        raise GroundingError(f"{path}: the file holds no state dict of tensors")
    return checkpoint


def _read(path: str | os.PathLike[str]) -> Any:
    if Path(path).suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            return {"state_dict": load_file(path), "meta": file.metadata() or {}}
    if old_loader.is_needed():
        return old_loader.load(path)
    safe_globals.install()
    return torch.load(path, map_location="cpu", weights_only=True)


def load_state(
    model: nn.Module,
    state: Mapping[str, Tensor],
    source: object,
    missing: Sequence[str] = (),
    unexpected: Sequence[str] = (),
) -> None:
    """Copy `state` into the model, or leave the model as it is and raise.

    Args:
        source: Where the weights came from, for the message.
        missing: Prefixes of the model's keys that `state` may lack.
        unexpected: Prefixes of keys in `state` that are left out where the model lacks them. A key under both a
            `missing` and an `unexpected` prefix is also left out when its shape differs.
    """
    current = model.state_dict()
    if all(key.startswith("module.") for key in state) and not any(key in current for key in state):
        state = {key.removeprefix("module."): value for key, value in state.items()}  # saved from a DDP wrapper
    may_lack, may_add = ((keys,) if isinstance(keys, str) else tuple(keys) for keys in (missing, unexpected))
    fitting = {key: value for key, value in state.items() if key in current and value.shape == current[key].shape}
    faults = {
        "missing": [key for key in current if key not in state and not key.startswith(may_lack)],
        "unexpected": [key for key in state if key not in current and not key.startswith(may_add)],
        "of another shape": [
            f"{key}: {tuple(value.shape)} in the file, {tuple(current[key].shape)} in the model"
            for key, value in state.items()
            if key in current and key not in fitting and not (key.startswith(may_lack) and key.startswith(may_add))
        ],
    }
    found = [f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in faults.items() if keys]
    if found:
        raise GroundingError(
            f"{source}: the weights do not fit the config's {type(model).__name__}. Keys: {'; '.join(found)}. "
            "Use the config that they were trained with, or declare the prefixes in the config's `weight_keys`."
        )
    if not fitting:
        raise GroundingError(f"{source}: none of the weights belongs to the config's {type(model).__name__}")
    model.load_state_dict({**current, **fitting})


def load_weights(
    model: nn.Module, path: str | os.PathLike[str], missing: Sequence[str] = (), unexpected: Sequence[str] = ()
) -> None:
    """Load a file with `read_checkpoint` and `load_state`."""
    load_state(model, read_checkpoint(path)["state_dict"], path, missing, unexpected)


def unwrapped(model: nn.Module) -> Any:
    """The model without its distributed wrapper."""
    return model.module if is_model_wrapper(model) else model


def weights_digest(model: nn.Module, settings: str) -> str:
    """A hash of a model's weights and of whatever else decides its results. Feature caches on disk depend on it."""
    digest = hashlib.sha256(settings.encode())
    for value in model.state_dict().values():
        digest.update(value.detach().cpu().float().contiguous().reshape(-1).numpy().data)
    return digest.hexdigest()
