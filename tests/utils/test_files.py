"""Paths as files store them."""

import ntpath
import os

import pytest

from mmground.utils.files import relative_path


@pytest.mark.parametrize(
    ("target", "wanted"),
    [(r"C:\photos\a.jpg", "../photos/a.jpg"), (r"D:\photos\a.jpg", "D:/photos/a.jpg"), (r"\\nas\p\a", "//nas/p/a")],
)
def test_a_path_on_another_drive_is_absolute(monkeypatch, target, wanted):
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        found = relative_path(target, r"C:\out")
    assert found == wanted
