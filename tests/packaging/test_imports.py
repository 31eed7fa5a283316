"""The plugin stands alone, and no modules import each other. `lint-imports` checks the rules in pyproject.toml."""

import graphlib
import json
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

PACKAGES = ("mmground", "dq_detr", "resc", "mdetr", "open_vocab")
MOST_LINES = 11_000
PROGRAM = f"""
import json, sys
import dq_detr, resc
print(json.dumps({{name: each.__file__ for name, each in sys.modules.items() if name.split(".")[0] in {PACKAGES}}}))
"""


@pytest.fixture(scope="module")
def loaded():
    """The files of our modules that importing both papers loads, by name."""
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_importing_a_paper_loads_no_toolkit_no_open_model_and_no_formats_reader(loaded):
    assert {"dq_detr.decoder", "resc.sub_query", "mmground.engine.runner"} <= loaded.keys()
    readers = tuple(f"mmground.formats.{name}" for name in ("coco", "flickr", "jsonl", "labelling.yolo", "benchmarks"))
    assert [name for name in loaded if name.startswith(("mmground.toolkit", "open_vocab", "mdetr", *readers))] == []


@pytest.mark.parametrize("paper", ["dq_detr", "resc"])
def test_importing_a_paper_loads_few_lines(paper, loaded):
    files = [file for name, file in loaded.items() if name.split(".")[0] in (paper, "mmground")]
    assert sum(len(Path(file).read_bytes().splitlines()) for file in files) <= MOST_LINES


def test_no_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count. A `CycleError` lists the modules."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("mmground.errors") < order.index("mmground.toolkit.cli")
