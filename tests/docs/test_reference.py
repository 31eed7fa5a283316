"""The committed reference pages are those that tools/write_reference.py writes from the source."""

import re
import runpy

import pytest

from mmground.toolkit.cli import COMMANDS, main


@pytest.fixture(scope="module")
def pages(repo):
    return {path.name: text for path, text in runpy.run_path(repo / "tools/write_reference.py")["pages"]().items()}


def test_the_committed_pages_are_up_to_date(repo, pages):
    for name, text in pages.items():
        assert (repo / "docs" / name).read_text("utf-8") == text, "run `python tools/write_reference.py`"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_section_has_the_options_of_its_help_which_groups_them(pages, command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    groups = [re.findall(r"^  (--[\w-]+)", part, re.MULTILINE) for part in capsys.readouterr().out.split("\n\n")]
    section = pages["commands.md"].split(f"## {command}\n")[1].split("\n## ")[0]
    assert {flag for group in groups for flag in group} <= set(re.findall(r"`(--[\w-]+)", section))
    assert max(map(len, groups)) <= 12


def test_every_registered_component_has_a_line(pages):
    from mmdet import registry

    import dq_detr  # noqa: F401

    ours = {
        name
        for each in vars(registry).values()
        if isinstance(each, registry.Registry)
        for name, part in each.module_dict.items()
        if part.__module__.split(".")[0] in ("mmground", "dq_detr", "mdetr", "resc", "open_vocab")
    }
    assert ours <= set(re.findall(r"^- `(\w+)`: \S", pages["components.md"], re.MULTILINE))
