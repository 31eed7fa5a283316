"""Each command replaces only what it wrote itself and nobody has changed since. `label` has a file of its own."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from mmground import GroundingError
from mmground.toolkit.cli import main


@pytest.fixture(autouse=True)
def data(scenes_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes_file.parent, "data")
    return f"data/{scenes_file.name}"


def files():
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "infer data/00000.png circle MODEL --out-dir out",
        "predict DATA MODEL --out out/p.jsonl",
        "baseline DATA --referrer gold --extractor given --out out/p.jsonl",
        "split DATA --out-dir out",
        "browse DATA --limit 2 --out-dir out",
        "configs --tools --out-dir out",
    ],
    ids=lambda command: command.split()[0],
)
def test_an_edited_output_stays_until_it_is_given_up(command, data, model_arguments, tmp_path, capsys):
    words = [
        own for word in command.split() for own in {"DATA": [data], "MODEL": model_arguments["resc"]}.get(word, [word])
    ]
    assert main(words) == main(words) == 0
    assert not any(str(tmp_path) in record.read_text() for record in Path("out").glob(".*"))
    edited = min(path for path in Path("out").rglob("[!.]*") if path.is_file())
    edited.write_text("mine")
    before = files()
    assert main(words) == 2 and files() == before
    assert f"{edited}: this file was changed" in capsys.readouterr().err
    assert main([*words, "--overwrite"]) == 0 and edited.read_bytes() != b"mine"


def test_pythons_pictures_follow_the_rule(make_inferencer):
    inferencer = make_inferencer("resc")
    (picture,) = inferencer("data/00000.png", "circle", out_dir="out")["files"]
    Path(picture).write_text("mine")
    with pytest.raises(GroundingError, match="was changed"):
        inferencer("data/00000.png", "circle", out_dir="out")
    inferencer("data/00000.png", "circle", out_dir="out", overwrite=True)
    with Image.open(picture) as image:
        assert image.format == "JPEG"


def test_split_leaves_no_old_test_set(data):
    split = ["split", data, "--out-dir", "out"]
    assert main([*split, "--test", "0.2"]) == main(split) == 0
    assert not Path("out/test.jsonl").exists()
    assert main([*split, "--test", "0.2"]) == 0
    for path in ("out/.mmground-split", "out/train.jsonl", "out/val.jsonl"):  # as 0.1.0 left it
        Path(path).unlink()
    assert main(split) == 2 and Path("out/test.jsonl").exists()
    assert main([*split, "--overwrite"]) == 0 and not Path("out/test.jsonl").exists()


def test_split_keeps_a_test_set_of_other_images(data):
    Path("test.jsonl").write_text(mine := json.dumps({"image": "other.jpg", "text": "a dog"}))
    assert main(["split", data, "--out-dir", ".", "--overwrite"]) == 0
    assert Path("test.jsonl").read_text() == mine


def test_split_keeps_the_copies_of_a_photograph_together():
    images = [shutil.copy(f"data/0000{n % 5}.png", f"{n}.png") for n in range(20)]
    Path("d.jsonl").write_text("".join(json.dumps({"image": image, "text": "a dog"}) + "\n" for image in images))
    assert main(["split", "d.jsonl", "--out-dir", "."]) == 0
    val = [Path(json.loads(line)["image"]).read_bytes() for line in Path("val.jsonl").read_text().splitlines()]
    assert (len(val), len(set(val))) == (4, 1)


def test_split_takes_blank_placeholders_for_different_images():
    for name in "abc":
        Image.new("RGB", (32, 24)).save(f"{name}.jpg")
    Path("d.jsonl").write_text("".join(json.dumps({"image": f"{name}.jpg", "text": "a dog"}) + "\n" for name in "abc"))
    assert main(["split", "d.jsonl", "--out-dir", ".", "--val", "0.3"]) == 0
    assert [len(Path(f"{name}.jsonl").read_text().splitlines()) for name in ("train", "val")] == [2, 1]


def test_browse_leaves_no_picture_of_an_earlier_run(data):
    for limit in "31":
        assert main(["browse", data, "--limit", limit, "--out-dir", "data"]) == 0
    assert (len(list(Path("data").glob("*.jpg"))), len(list(Path("data").glob("*.png")))) == (1, 6)


@pytest.mark.parametrize("paper", ["resc", "mdetr"])
def test_convert_leaves_a_model_folder_whole_and_says_so_first(paper, model_folder, capsys):
    shutil.copytree(model_folder, "mine")
    before = files()
    assert main(["convert", paper, "unread.pth", "--dataset", "refcoco", "--out", "mine"]) == 2
    assert "config.py: this file is not this command's own" in capsys.readouterr().err and files() == before


def test_export_leaves_no_weights_of_an_earlier_one(model_arguments):
    export = ["export", *model_arguments["resc"], "--out", "out"]
    assert main([*export, "--cfg-options", "export_weights_apart=True"]) == 0
    assert Path("out/weights.bin").exists()
    assert main(export) == 0 and not Path("out/weights.bin").exists()
