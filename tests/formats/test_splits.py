"""Splits stay apart, and an image in both train and val is refused."""

import json
import shutil
from pathlib import Path

import pytest

from mmground.errors import GroundingError
from mmground.formats import read_records
from mmground.toolkit.cli import main

ROW = "0 0.5 0.5 0.2 0.5"
CORNERS = "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
XML = f"<annotation><object><name>cat</name><bndbox>{CORNERS}</bndbox></object></annotation>"
PARTS = {"Train": "a", "Validation": "b", "Test": "c"}


def voc(split, name):
    return {f"Annotations/{name}.xml": XML, f"JPEGImages/{name}.jpg": None, f"ImageSets/Main/{split}.txt": name}


def voc_folders(split, name):
    return {f"Annotations/{split}/{name}.xml": XML, f"JPEGImages/{split}/{name}.jpg": None}


def yolo_folders(split, name):
    return {f"labels/{split}/{name}.txt": ROW, f"images/{split}/{name}.jpg": None, "classes.txt": "cat"}


def ultralytics(split, name):
    settings = "train: images/Train\nval: images/Validation\ntest: images/Test\nnames: [cat]"
    return {**yolo_folders(split, name), "data.yaml": settings}


def cvat_yolo(split, name):
    """https://docs.cvat.ai/docs/dataset_management/formats/format-yolo"""
    lists = "".join(f"{each} = data/{each}.txt\n" for each in PARTS)
    files = {f"obj_{split}_data/{name}.jpg": None, f"obj_{split}_data/{name}.txt": ROW, "obj.names": "cat\n"}
    settings = f"classes = 1\n{lists}names = data/obj.names\nbackup = backup/\n"
    return {**files, f"{split}.txt": f"data/obj_{split}_data/{name}.jpg\n", "obj.data": settings}


def cvat_xml(split, name):
    box = '<box label="cat" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    images = "".join(f'<image name="{n}.jpg" subset="{s}">{box}</image>' for s, n in PARTS.items())
    return {"annotations.xml": f"<annotations>{images}</annotations>", f"images/{split}/{name}.jpg": None}


def written(tree, layout):
    return tree({name: content for part in PARTS.items() for name, content in layout(*part).items()})


def stems(records):
    return [Path(record["img_path"]).stem for record in records]


def finetuning_splits(data, val=None):
    from mmground.toolkit.finetune.data import read_splits
    from mmground.toolkit.model_zoo.folders import History

    (splits := read_splits([data], val)).hold_out(History(), 0, needs_val=True)
    return stems(splits.train), stems(splits.val)


@pytest.mark.parametrize("layout", [voc, voc_folders, yolo_folders, ultralytics, cvat_yolo, cvat_xml])
def test_splits_are_never_read_as_one_unasked(tree, layout):
    root = written(tree, layout)
    with pytest.raises(GroundingError, match="choose a split"):
        read_records(root)
    assert [stems(read_records(root, split)) for split in ("train", "val", "test")] == [["a"], ["b"], ["c"]]
    assert sorted(stems(read_records(root, "all"))) == ["a", "b", "c"]
    assert finetuning_splits(root) == (["a"], ["b"])


def test_cvats_yolo_is_read_from_its_obj_data_too(tree):
    assert stems(read_records(written(tree, cvat_yolo) / "obj.data", "test")) == ["c"]


@pytest.mark.parametrize("layout", [voc, ultralytics, cvat_yolo])
def test_an_image_in_train_and_val_is_refused_and_listed(tree, capsys, layout):
    root = written(tree, layout)
    if layout is ultralytics:
        shutil.copy(root / "images/Train/a.jpg", root / "images/Validation")
    else:
        lists = root / "ImageSets/Main" if layout is voc else root
        (lists / "Validation.txt").write_text("\n".join((lists / f"{s}.txt").read_text() for s in list(PARTS)[:2]))
    for split in ("train", "val"):
        with pytest.raises(GroundingError, match=r"a\.jpg is also in the split"):
            read_records(root, split)
    assert main(["check-data", str(root), "--split", "val", "--json", "--strict"]) == 1
    assert [problem["kind"] for problem in json.loads(capsys.readouterr().out)["problems"]] == ["shared_image"]


def lines(*names, **more):
    phrases = [{"text": "cat", "boxes": [more.get("box", [1, 1, 9, 9])]}]
    return "\n".join(json.dumps({"image": f"{name}.jpg", "text": "a cat", "phrases": phrases}) for name in names)


@pytest.mark.parametrize("shared", ["a", "copy"])
def test_finetuning_refuses_a_val_image_that_train_has_under_any_name(tree, shared):
    root = tree({"a.jpg": None, "b.jpg": None, "train.jsonl": lines("a", "b"), "val.jsonl": lines(shared)})
    shutil.copy(root / "a.jpg", root / "copy.jpg")
    for arguments in ((root,), (root / "train.jsonl", root / "val.jsonl")):
        with pytest.raises(GroundingError, match=f"in both train and val, such as .*{shared}.jpg"):
            finetuning_splits(*arguments)


def test_a_val_split_that_is_drawn_holds_no_copy_of_a_training_image(tree):
    root = tree({**{f"{n}.jpg": None for n in range(30)}, "all.jsonl": lines(*range(40))})
    for number in range(10):
        shutil.copy(root / f"{number}.jpg", root / f"{number + 30}.jpg")
    train, val = finetuning_splits(root / "all.jsonl")
    assert len(train + val) == 40 and not {int(n) % 30 for n in train} & {int(n) % 30 for n in val}


def test_finetuning_needs_a_sign_of_the_frame_of_turned_photographs(tree):
    root = tree({"a.jpg": 6, "b.jpg": 6, "train.jsonl": lines("a"), "val.jsonl": lines("b")})  # shown as 60x90
    with pytest.raises(GroundingError, match="the boxes fit both its frames"):
        finetuning_splits(root)
    tree({"val.jsonl": lines("b", box=[1, 1, 9, 80])})
    assert finetuning_splits(root) == (["a"], ["b"])
