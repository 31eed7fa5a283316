"""Writing a model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine.config import Config
from safetensors.torch import save

from mmground import __version__
from mmground.bundled.folders import CARD, CONFIG, FORMAT_VERSION, MANIFEST, WEIGHTS, plain_config
from mmground.errors import warn
from mmground.files import atomic_path
from mmground.models import hub
from mmground.models.pretrained import frozen_encoders
from mmground.pictures import DEFAULT_THRESHOLD


def config_text(cfg: Config) -> str:
    """A config as one file that needs no other. mmengine's own dump does not escape every text."""
    return "".join(f"{key} = {pformat(value, width=110, sort_dicts=False)}\n" for key, value in cfg.to_dict().items())


def pin_encoders(model: Any, cfg: Config) -> dict[str, dict[str, str]]:
    """Name in the config the commit of each encoder that stays on the hub, and return those by the encoder's place."""
    pinned = {}
    for place, encoder in frozen_encoders(model).items():
        if Path(name := str(encoder.name)).is_dir():
            continue  # a local one travels with the trained weights
        revision = hub.commit(name, encoder.revision)
        cfg.merge_from_dict({f"model.{place}.revision": revision})
        pinned[place] = {"name": name, "revision": revision, "checksum": encoder.checksum()}
    return pinned


def write_model_folder(folder: Path, model: Any, cfg: Config, scores: Mapping[str, Any], card: str) -> None:
    """Write everything but the plot. The manifest comes last, so that a folder with one is whole."""
    encoders = pin_encoders(model, cfg)
    for place in frozen_encoders(model).keys() - encoders.keys():
        warn(f"model.{place} is read from a local folder, which another machine needs too")
    left_out = tuple(f"{place}." for place in encoders)
    declared = (cfg.get("weight_keys") or {}).get("missing", ())
    cfg.weight_keys = {
        **(cfg.get("weight_keys") or {}),
        "missing": sorted({*left_out, *([declared] if isinstance(declared, str) else declared)}),
    }
    text = config_text(cfg)
    plain_config(text, cfg.filename or "the config")  # or the folder could not be opened
    state = {
        key: value.cpu().contiguous().clone()
        for key, value in model.state_dict().items()
        if not key.startswith(left_out)
    }
    manifest = {
        "format_version": FORMAT_VERSION,
        "mmground": __version__,
        "classes": cfg.get("class_prompts"),
        "threshold": cfg.get("score_threshold", DEFAULT_THRESHOLD),
        "encoders": encoders,
        "scores": dict(scores),
    }
    card += "\n## Use\n\n```bash\n" + _USE[bool(manifest["classes"])] + "```\n\n"
    card += f"`{MANIFEST}` holds the default threshold, {manifest['threshold']:g}, and any classes and prompts.\n"
    card += "".join(
        f"\n- `{place}` comes from `{each['name']}` on the Hugging Face hub, at `{each['revision']}`."
        for place, each in encoders.items()
    )
    files = {WEIGHTS: save(state, {"cfg": text}), CONFIG: text.encode(), CARD: f"{card}\n".encode()}
    for name, content in (files | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}).items():
        with atomic_path(folder / name) as path:
            path.write_bytes(content)


_USE = {
    False: 'mmground infer photo.jpg "a sentence" --model THIS_FOLDER\nmmground serve --model THIS_FOLDER\n',
    True: "mmground label photos --model THIS_FOLDER --out labels.json\nmmground serve --model THIS_FOLDER\n",
}
