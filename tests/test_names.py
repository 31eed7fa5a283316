"""A search for a class's name finds one class."""

import re
from collections import defaultdict


def test_no_class_name_is_defined_twice(repo):
    places = defaultdict(list)
    for path in (repo / "projects").rglob("*.py"):
        for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE):
            places[name].append(path.relative_to(repo).as_posix())
    assert len(places) > 100
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
