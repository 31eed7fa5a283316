"""Every part in the tables of docs/mmdetection.md is used by a test in this folder."""

import ast
import re
from pathlib import Path

HERE = Path(__file__).resolve()


def code_of(path):
    """A test file without its comments and docstrings, where a name proves nothing."""
    return re.sub(r'""".*?"""', "", ast.unparse(ast.parse(path.read_text("utf-8"))), flags=re.DOTALL)


def test_every_row_has_a_test(repo):
    cells = re.findall(r"^\| (`.+?) \|", (repo / "docs/mmdetection.md").read_text("utf-8"), re.MULTILINE)
    names = {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}
    code = "\n".join(code_of(path) for path in HERE.parent.glob("test_*.py") if path != HERE)
    assert {"ODVGDataset", "Mosaic", "GLIP", "get_flops.py"} <= names
    patterns = {name: r"(?<!\w)" + ".+".join(map(re.escape, name.split())) + r"(?!\w)" for name in names}
    assert {name for name, pattern in patterns.items() if not re.search(pattern, code)} == set()
