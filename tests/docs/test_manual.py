"""The manual's marked commands run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("projects/**/*.md"), *ROOT.glob("examples/*/*.md")]
)


def marked_blocks(page):
    return re.findall(r"^<!-- test -->\n```bash\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if marked_blocks(page)], ids=name)
def test_the_marked_commands_run(page, tmp_path):
    """A page's blocks run in order, in a folder with a copy of the checkout's configs, tools and examples."""
    for folder in ("configs", "tools", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-euxo", "pipefail", "-c", "\n".join(marked_blocks(page))]
    result = subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_marks_links_and_named_configs_are_real(page):
    text = page.read_text("utf-8")
    assert text.splitlines().count("<!-- test -->") == len(marked_blocks(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", prose(target), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    for path in re.findall(r"(?<![\w/])(?:configs/\w+|tools)/[\w/+-]+\.(?:py|sh)\b", text):
        assert (ROOT / path).is_file(), path
