"""Any text, in any locale, to any reader."""

import json
import os
import subprocess
import sys

import pytest

LOCALES = {
    "ascii": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    "a pipe on Windows": {"PYTHONIOENCODING": "cp1252"},
}


def mmground(locale, *arguments):
    command = [sys.executable, "-m", "mmground", *arguments]
    result = subprocess.run(command, env={**os.environ, **LOCALES[locale]}, capture_output=True)
    return result.returncode, (result.stdout + result.stderr).decode("utf-8")


@pytest.mark.parametrize("locale", LOCALES)
def test_names_and_classes_are_printed_as_they_are(photo, tmp_path, locale):
    photo.rename(tmp_path / "café.png")
    coco = {
        "images": [{"id": 1, "file_name": "café.png", "width": 90, "height": 60}],
        "categories": [{"id": 1, "name": "猫"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40]}],
    }
    (tmp_path / "数据.json").write_text(json.dumps(coco))
    status, output = mmground(locale, "check-data", tmp_path / "数据.json", "--images", tmp_path, "--strict")
    assert status == 0 and "猫" in output, output
    status, output = mmground(locale, "check-data", tmp_path / "无.json")
    assert status == 2 and "无.json" in output


def test_labels_that_are_written_under_an_ascii_locale_are_read_back(model_arguments, photo, tmp_path):
    photo.rename(tmp_path / "café.png")
    out = tmp_path / "标签.json"
    options = ["--classes", "猫=circle", "--threshold", "0", "--format", "coco", "--out", out]
    status, output = mmground("ascii", "label", tmp_path, *options, *model_arguments["dq-detr"])
    assert status == 0, output
    written = json.loads(out.read_bytes())
    assert (written["images"][0]["file_name"], written["categories"][0]["name"]) == ("café.png", "猫")
    assert mmground("ascii", "check-data", out)[0] == 0


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_stops_early_gets_no_message(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command, env = [sys.executable, "-m", "mmground", "configs"], {**os.environ, "PYTHONUNBUFFERED": unbuffered}
        result = subprocess.run(command, env=env, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")
