"""Configs that earlier releases stored."""

import pytest
from mmengine.config import Config

from mmground.toolkit.model_zoo.loading import load_config
from mmground.utils.catalog import CONFIG_ROOT, config_names
from mmground.utils.config_upgrade import upgrade_config
from mmground.utils.configs import import_parts, registered

SWITCHES = {"text_queries", "gaussian_attention", "box_sampling"}


@pytest.mark.parametrize(
    ("stored", "parts"),
    [
        ("0.1.0/paper/config.py", ["LearnedQueries", "AnchorAttention", "LogitRefinement"]),
        ("ed21100/packed-paper", ["LearnedQueries", "AnchorAttention", "LogitRefinement"]),
        ("0.1.0/extended/config.py", ["TextQueries", "GaussianAttention", "BoxSampler"]),
    ],
)
def test_the_heads_switches_become_named_parts(stored, parts, repo, released_folder):
    is_run = stored.endswith(".py")
    head = load_config(repo / "tests/released" / stored if is_run else released_folder("packed-paper")).model.bbox_head
    assert [head[name].type for name in ("start", "attention", "refine")] == parts
    assert not SWITCHES & head.keys()


def test_a_switch_overrules_a_named_part_and_other_parts_keep_such_an_argument():
    head = {"type": "mmdet.DualQueryHead", "text_queries": False, "start": {"type": "TextQueries", "num_heads": 2}}
    cfg = {"model": {"type": "Mine", "heads": [head], "neck": {"type": "MyNeck", "text_queries": True}}}
    upgrade_config(cfg)
    assert cfg["model"]["heads"] == [{"type": "mmdet.DualQueryHead", "start": {"type": "LearnedQueries"}}]
    assert cfg["model"]["neck"] == {"type": "MyNeck", "text_queries": True}


def test_a_shipped_config_needs_no_upgrade():
    for name in (name for name in config_names(bases=True) if name.startswith("_base_/models/")):
        cfg = Config.fromfile(CONFIG_ROOT / name, import_custom_modules=False)
        before = cfg.to_dict()
        upgrade_config(cfg)
        assert cfg.to_dict() == before, name


def test_the_open_model_gets_its_own_class_and_keeps_its_classes(released_folder):
    cfg = load_config(released_folder("tuned-open"))
    assert (cfg.model.type, cfg.custom_imports.imports) == ("OpenDQDETR", ["dq_detr", "open_vocab"])
    assert cfg.model.classes == list(cfg.class_prompts.values())
    assert cfg.export_weights_apart and "export_weights_apart" not in cfg.model.test_cfg


@pytest.mark.parametrize(("layers", "kind"), [(2, "AttentionNeck"), (0, "ReSCNeck")])
def test_rescs_neck_is_named_by_whether_it_has_attention(layers, kind):
    upgrade_config(cfg := {"model": {"neck": {"type": "ReSCNeck", "attention_layers": layers, "num_heads": 3}}})
    assert cfg["model"]["neck"] == {"type": kind, **({"attention_layers": 2, "num_heads": 3} if layers else {})}


def test_a_third_party_detector_gets_its_import():
    upgrade_config(cfg := {"custom_imports": {"imports": "mmground.register"}, "model": {"type": "ZeroShotPeer"}})
    assert cfg["custom_imports"]["imports"] == ["mmground.register", "open_vocab"]


def test_the_imports_of_d40b246s_mask_benchmark_work_without_an_upgrade():
    """mmdet's scripts do them as they read the file."""
    import_parts({"custom_imports": {"imports": ["mmground.register", "mmground.apis.masking"]}}, "the config")
    assert registered("MaskingEvaluator")
