"""The one place where the configs that earlier releases stored, in runs and model folders, become today's."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def upgrade_config(cfg: Any) -> None:
    """Bring a `Config`, or a dict of its settings, up to date in place. One that is up to date stays as it is."""
    for step in _STEPS:
        step(cfg)


def custom_imports(cfg: Any) -> list[str]:
    """The modules that a config imports."""
    named = (cfg.get("custom_imports") or {}).get("imports") or []
    return [named] if isinstance(named, str) else list(named)


def _parts(value: Any, *kinds: str) -> Iterator[Any]:
    """The configs of the parts of these types, at any depth."""
    if isinstance(value, Mapping):
        if str(value.get("type")).removeprefix("mmdet.") in kinds:
            yield value
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _parts(item, *kinds)


def _name_the_heads_parts(cfg: Any) -> None:
    """Three switches chose between the paper's part and an extension, and overruled a part that was named."""
    switches = {
        "text_queries": ("start", "LearnedQueries", "TextQueries"),
        "gaussian_attention": ("attention", "AnchorAttention", "GaussianAttention"),
        "box_sampling": ("refine", "LogitRefinement", "BoxSampler"),
    }
    for head in _parts(cfg.get("model"), "DualQueryHead", "ProposalHead"):
        for switch, (part, papers, extension) in switches.items():
            if (is_on := head.pop(switch, None)) is not None:
                head[part] = {"type": extension if is_on else papers}


def _give_the_open_model_its_class(cfg: Any) -> None:
    """It was a `DQDETR` with other parts, three of which each knew of a class adapter."""
    for model in _parts(cfg.get("model"), "DQDETR", "OpenDQDETR"):
        if not any(_parts(model.get("encoder"), "ProposalEncoder")):
            continue
        model["type"] = "OpenDQDETR"
        model["encoder"].pop("embed_dims", None)
        model["encoder"].pop("num_classes", None)
        if classes := model["text_neck"].pop("classes", None):
            model["classes"] = classes
        model.pop("trained_parts", None)
        (model["neck"].get("adapter") or {}).pop("dropout", None)  # it is no longer trained


def _name_rescs_attention_neck(cfg: Any) -> None:
    for neck in _parts(cfg.get("model"), "ReSCNeck", "AttentionNeck"):
        if neck.get("attention_layers"):
            neck["type"] = "AttentionNeck"
        elif "attention_layers" in neck or "ReSCNeck" in neck["type"]:
            neck["type"] = "ReSCNeck"
            neck.pop("attention_layers", None)
            neck.pop("num_heads", None)


def _move_the_exports_setting(cfg: Any) -> None:
    if (is_apart := ((cfg.get("model") or {}).get("test_cfg") or {}).pop("export_weights_apart", None)) is not None:
        cfg["export_weights_apart"] = is_apart


def _import_open_vocab(cfg: Any) -> None:
    """OWL and the third-party detectors came with every model."""
    imports = custom_imports(cfg)
    if "open_vocab" not in imports and any(_parts(cfg.get("model"), "OwlProposer", "OwlPhraseEncoder", "ZeroShotPeer")):
        cfg["custom_imports"] = {**(cfg.get("custom_imports") or {}), "imports": [*imports, "open_vocab"]}


def _name_what_loads_the_tested_model(cfg: Any) -> None:
    """A benchmark's config did not name the function that adds its model."""
    if "tested" in cfg:
        cfg["tested"].setdefault("type", "mmground.toolkit.model_zoo.tested_model:with_tested_model")


def _drop_the_wording_rules(cfg: Any) -> None:
    ((cfg.get("model") or {}).get("test_cfg") or {}).pop("follow_wording", None)


_STEPS: tuple[Callable[[Any], None], ...] = (  # the oldest first
    _name_the_heads_parts,
    _give_the_open_model_its_class,
    _name_rescs_attention_neck,
    _move_the_exports_setting,
    _import_open_vocab,
    _name_what_loads_the_tested_model,
    _drop_the_wording_rules,
)
