"""The configs and the models that ship with the package."""

import difflib
import os
from pathlib import Path

from mmground.errors import GroundingError
from mmground.toolkit.model_zoo.folders import CONFIG, MANIFEST, WEIGHTS, is_export, is_model_folder, read_manifest

_PACKAGE = Path(__file__).resolve().parents[1]
_SHIPPED = _PACKAGE / ".mim" if (_PACKAGE / ".mim").is_dir() else _PACKAGE.parents[1]  # a wheel, or the checkout
CONFIG_ROOT = _SHIPPED / "configs"
TOOLS_ROOT = _SHIPPED / "tools"

DEFAULT_MODEL = "dq-detr-open"
REFERRING_MODEL = "resc-open"
NO_WEIGHTS = "none"  # the checkpoint that a test script is given for a model which brings its weights
BUNDLED = {  # each is a model folder here; these are the configs that trained them
    DEFAULT_MODEL: "dq_detr/dq-detr_open.py",
    REFERRING_MODEL: "resc/resc_open.py",
    "dq-detr-tiny": "dq_detr/dq-detr_tiny_flickr30k.py",
    "resc-tiny": "resc/resc_tiny_flickr30k.py",
}


def bundled_file(name: str) -> Path:
    """A bundled model's folder, or a list that ships beside those."""
    return _PACKAGE / "bundled" / name


def config_names(bases: bool = False) -> list[str]:
    """The shipped configs, as paths under configs/. `bases` adds the parts in `_base_`."""
    names = sorted(path.relative_to(CONFIG_ROOT).as_posix() for path in CONFIG_ROOT.rglob("*.py"))
    return [name for name in names if bases or "_base_/" not in name]


def config_path(name: str) -> Path:
    """The file of a shipped config, given a bundled model, a path under configs/ or a file name; `.py` is optional."""
    wanted = BUNDLED.get(name, name).removeprefix("configs/").removesuffix(".py") + ".py"
    names = config_names(bases=True)
    matches = [wanted] if wanted in names else [other for other in names if other.endswith(f"/{wanted}")]
    if len(matches) > 1:
        raise GroundingError(f"{name}: several configs have that name: {', '.join(matches)}")
    if not matches:
        close = difflib.get_close_matches(Path(wanted).stem, [*BUNDLED, *(Path(other).stem for other in names)], 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise GroundingError(f"{name}: no such config.{hint} `mmground configs` lists the shipped ones.")
    return CONFIG_ROOT / matches[0]


def _located(name: str | os.PathLike[str]) -> Path:
    return bundled_file(str(name)) if name in BUNDLED else Path(name).expanduser()


def weights_path(weights: str | os.PathLike[str]) -> Path:
    """An existing weights file, given its path, its model folder or the name of a bundled model."""
    path = _located(weights)
    if "://" in str(weights):
        raise GroundingError(f"{weights}: weights are read from a local file; download this one first")
    path = path / WEIGHTS if is_model_folder(path) else path
    if not path.is_file():
        raise GroundingError(f"{path}: the weights file does not exist")
    return path


def resolve_model(
    model: str | os.PathLike[str], weights: str | os.PathLike[str] | None = None
) -> tuple[Path, Path | None]:
    """The config and the weights of a bundled model, a model folder, a config file or a shipped config's name.

    The first two bring weights of their own; `weights` replaces them.
    """
    config = _located(model)
    if is_model_folder(config):
        read_manifest(config)
        return config / CONFIG, weights_path(config / WEIGHTS if weights is None else weights)
    if is_export(config):
        raise GroundingError(
            f"{model}: an export runs in `infer`, `label` and `serve`; give the model that it came from"
        )
    if config.is_dir():
        raise GroundingError(f"{model}: a model folder has a {MANIFEST}; `mmground pack` makes one from a checkpoint")
    if config.suffix in (".pth", ".pt", ".safetensors"):
        raise GroundingError(f"{model}: these are weights; the model is a config file or one of {', '.join(BUNDLED)}")
    if not config.is_file():
        config = config_path(str(model))
    return config, None if weights is None else weights_path(weights)
