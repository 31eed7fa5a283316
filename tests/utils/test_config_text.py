"""Configs as text, against Python's and mmengine's own readers."""

import random

from mmengine.config import Config

from mmground.utils.config_text import OWN_FOLDER, OwnFile, config_text, plain_config

PIECES = [
    "{{fileDirname}}",
    "{{$HOME:x}}",
    "{{_base_.x}}",
    "{",
    "}",
    "'",
    '"',
    "\\",
    "\n",
    "class",
    "ﬁ",
    "红",
    " ",
    "a",
]


def made_up(rng, depth):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 4)))

    items = [made_up(rng, depth - 1) for _ in range(rng.randint(0, 4))] if depth else []
    containers = [items, tuple(items), {text(): item for item in items}]
    return rng.choice([text(), rng.choice([None, True, -2, 1e-5]), *containers * depth])


def test_any_plain_config_comes_back_as_it_was(tmp_path):
    rng = random.Random(0)
    settings = {f"setting_{number}": made_up(rng, 3) for number in range(100)}
    text = config_text(settings)
    assert plain_config(text, "it") == settings
    (tmp_path / "config.py").write_text(text + config_text({"file": OwnFile(f"{OWN_FOLDER}a.txt")}), encoding="utf-8")
    assert Config.fromfile(tmp_path / "config.py").to_dict() == {**settings, "file": f"{tmp_path}/a.txt"}
