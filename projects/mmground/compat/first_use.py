"""Fault: the first import of mim or yapf on an account writes a cache, and kills a process that starts beside it.

mim fails if its folder appears after it has looked. yapf, which mmengine imports, names its file before it is whole.

Remedy: step in just before those imports. `mmground.pth` sets this up, because under mim nothing else of ours has run.
"""

import importlib
import os
import sys


def _make_mim_folder() -> None:
    os.makedirs(os.path.expanduser("~/.cache/mim"), exist_ok=True)


def _write_grammars_whole() -> None:
    grammar = importlib.import_module("yapf_third_party._ylib2to3.pgen2.grammar").Grammar
    dump = grammar.dump

    def dump_whole(self: object, filename: str) -> None:
        draft = f"{filename}.{os.urandom(8).hex()}"  # machines may share the folder, and so a process id
        dump(self, draft)
        os.replace(draft, filename)

    grammar.dump = dump_whole


_BEFORE = {"mim.utils.default": _make_mim_folder, "yapf_third_party._ylib2to3.pygram": _write_grammars_whole}


class FirstUseFinder:
    """Finds nothing. It comes first on `sys.meta_path` to learn which module is about to run."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _BEFORE:
            _BEFORE[name]()


def install() -> None:
    """Insert the finder, once."""
    if not any(isinstance(finder, FirstUseFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, FirstUseFinder())
