"""Writing a model folder."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from safetensors.torch import save

from mmground import __version__
from mmground.errors import GroundingError
from mmground.formats.limits import DEFAULT_THRESHOLD
from mmground.models import hub
from mmground.models.pretrained import HFEncoder, frozen_encoders
from mmground.toolkit.model_zoo.configs import MANIFEST_SETTINGS, model_settings, read_config
from mmground.toolkit.model_zoo.folders import CARD, ENCODERS, Encoder, Manifest
from mmground.utils.catalog import CONFIG, MANIFEST, WEIGHTS
from mmground.utils.config_text import OWN_FOLDER, OwnFile, config_text, plain_config
from mmground.utils.configs import map_settings

_ENCODER_FILES = (  # beside its weights
    *("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
)
_USE = {
    False: 'mmground infer photo.jpg "a sentence" --model THIS_FOLDER{0}\nmmground serve --model THIS_FOLDER{0}\n',
    True: "mmground label photos --model THIS_FOLDER{0} --out labels.json\nmmground serve --model THIS_FOLDER{0}\n",
}


def write_model_folder(
    folder: Path, model: Any, cfg: Config, scores: Mapping[str, Any], card: str, recipe: Mapping[str, Any] | None = None
) -> bool:
    """Write a model into an empty folder, with no path of this machine. Returns whether opening it needs `trust`.

    `recipe` has the settings that train it again, with an `OwnFile` for each file.
    """
    revisions = {
        part.name: hub.commit(part.name, part.revision)
        for part in model.modules()
        if isinstance(part, HFEncoder) and part.name and not hub.is_folder(part.name)
    }
    copies: dict[str, str] = {}

    def portable(key: object, value: Any) -> Any:
        if isinstance(value, dict) and value.get("name") in list(revisions) and not value.get("revision"):
            return {**value, "revision": revisions[value["name"]]}
        if key == "name" and hub.is_folder(value):
            if value not in copies:
                copies[value] = f"{ENCODERS}/{len(copies)}"
                _copy_encoder(Path(value), folder / copies[value])
            return OwnFile(OWN_FOLDER + copies[value])
        listed = [item for item in value if os.path.isfile(str(item))] if isinstance(value, (list, tuple)) else [value]
        if paths := [item for item in listed if isinstance(item, str) and os.path.isabs(item)]:
            raise GroundingError(
                f"`{key}` names {paths[0]}, but a model folder must work on any machine; make it relative"
            )
        return value

    settings = map_settings({**model_settings(cfg.to_dict()), **(recipe or {})}, portable)
    encoders = {
        place: Encoder(name=copies.get(name, name), revision=revisions.get(name), checksum=encoder.checksum())
        for place, encoder in frozen_encoders(model).items()
        for name in [str(encoder.name)]
    }
    keys = settings.get("weight_keys") or {}
    missing = {*(f"{place}." for place in encoders), *_listed(keys.get("missing", ()))}
    settings["weight_keys"] = {**keys, "missing": sorted(missing)}
    tuned = {key: value for key in MANIFEST_SETTINGS if (value := settings.pop(key, None))}
    text = config_text(settings)
    plain_config(text, cfg.filename or "the config")  # or the folder could not be opened
    threshold = float(cfg.get("score_threshold", DEFAULT_THRESHOLD))
    if not 0 <= threshold <= 1:
        raise GroundingError(f"`score_threshold` is a score from 0 to 1, not {threshold}")
    classes = dict(cfg.get("class_prompts") or {}) or None
    manifest = Manifest(
        mmground=__version__,
        classes=classes,
        threshold=threshold,
        encoders=encoders,
        scores={**scores},
        **tuned,
    )

    (folder / WEIGHTS).write_bytes(_trained_weights(model, {"cfg": config_text(model_settings(settings))}))
    (folder / CONFIG).write_bytes(text.encode())
    (folder / MANIFEST).write_bytes(f"{json.dumps(manifest.model_dump(), indent=2)}\n".encode())
    needs_trust = _needs_trust(folder)
    card += "\n## Use\n\n```bash\n" + _USE[bool(classes)].format(" --trust" if needs_trust else "") + "```\n\n"
    card += f"`{MANIFEST}` holds the default threshold, {threshold:g}, and any classes, prompts and class thresholds.\n"
    card += "".join(
        f"\n- `{place}` comes from `{each.name}` on the Hugging Face hub, at `{each.revision}`."
        for place, each in encoders.items()
        if each.revision
    )
    (folder / CARD).write_bytes(f"{card.rstrip()}\n".encode(errors="replace"))
    return needs_trust


def _trained_weights(model: Any, header: dict[str, str]) -> bytes:
    """A .safetensors file of everything but the frozen encoders."""
    left_out = tuple(f"{place}." for place in frozen_encoders(model))
    state = {key: value for key, value in model.state_dict().items() if not key.startswith(left_out)}
    if not state:
        raise GroundingError(f"{type(model).__name__} has no trained weights of its own; hand over its config")
    return save({key: value.cpu().contiguous().clone() for key, value in state.items()}, header)


def _listed(prefixes: str | Iterable[str]) -> Iterable[str]:
    return [prefixes] if isinstance(prefixes, str) else prefixes


def _copy_encoder(source: Path, target: Path) -> None:
    """transformers' files of a local encoder, without the paths that it notes in them."""
    target.mkdir(parents=True)
    for path in filter(
        Path.is_file, (source / name for name in {*hub.WEIGHTS.choose(os.listdir(source)), *_ENCODER_FILES})
    ):
        if path.name.endswith("config.json"):
            settings = json.loads(path.read_bytes(), object_hook=_without_paths)
            (target / path.name).write_bytes(f"{json.dumps(settings, indent=2)}\n".encode())
        else:
            shutil.copyfile(path, target / path.name)


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.endswith(("_path", "_file", "_dir"))}


def _needs_trust(folder: Path) -> bool:
    try:
        read_config(folder / CONFIG)
    except GroundingError:
        return True
    return False
