"""`mmground label`, and what other tools make of its files."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import supervision
import yaml
from PIL import Image
from pycocotools.coco import COCO
from skimage import data

from mmground import GroundingInferencer
from mmground.formats import read_records
from mmground.toolkit.cli import main

CLASSES = ["circle", "红 <sq&uare>", "no"]
OUT = {"coco": "l.json", "yolo": "yolo", "voc": "voc", "label-studio": "s.json", "cvat": "c.xml", "jsonl": "l.jsonl"}


@pytest.fixture
def photos(tmp_path, blocks):
    (tmp_path / "photos/sub folder").mkdir(parents=True)
    for seed, name in enumerate(["a.jpg", "a.png", "sub folder/a.jpg", "é #1.bmp"]):
        blocks(seed, (90 + 10 * seed, 60)).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


@pytest.fixture
def label(photos, model_folder, tmp_path):
    def run(form="coco", *options, source=photos):
        out = tmp_path / "out" / OUT[form]
        return main(
            ["label", str(source), "--model", str(model_folder), "--out", str(out), "--format", form, *options]
        ), out

    return run


@pytest.fixture
def wanted(photos, model_folder):
    results = GroundingInferencer(model_folder)(sorted(photos.rglob("*.*")))["predictions"]
    return [(r["width"], r["height"], item["label"], *item["box"]) for r in results for item in r["predictions"]]


@pytest.mark.parametrize("form", OUT)
def test_what_is_written_reads_back_the_same(label, form, wanted, boxes_of, assert_same):
    status, out = label(form, "--all-labels")
    assert status == 0 and len(wanted) >= 12
    if form == "label-studio":  # its tasks count as data once somebody has accepted their predictions
        out.write_text(out.read_text().replace('"predictions"', '"annotations"'))
    assert_same(boxes_of(out), wanted, 0.51 if form == "voc" else 0.02)
    assert list(read_records(out).source.classes) == CLASSES


@pytest.mark.parametrize("form", ["coco", "yolo", "voc"])
def test_supervision_and_pycocotools_accept_it(label, form, photos, wanted, assert_same):
    out, kind = label(form, "--all-labels")[1], supervision.DetectionDataset
    if form == "coco":
        assert all(0 <= item["score"] <= 1 for item in COCO(out).anns.values())
        dataset = kind.from_coco(str(photos), str(out))
    elif form == "yolo":
        parts = ([str(out / folder / split) for folder in ("images", "labels")] for split in ("train", "val"))
        dataset = kind.merge([kind.from_yolo(*part, str(out / "data.yaml")) for part in parts])
    else:
        dataset = kind.from_pascal_voc(str(out / "JPEGImages"), str(out / "Annotations"))
    found = [
        (*image.shape[1::-1], dataset.classes[label], *box)
        for _, image, boxes in dataset
        for label, box in zip(boxes.class_id, boxes.xyxy, strict=True)
    ]
    assert_same(found, wanted, 1.51 if form == "voc" else 0.02)  # it takes 1 off VOC's coordinates


_DATUMARO = """
import datumaro, json, sys
data = datumaro.Dataset.import_from(*sys.argv[1:])
names = [label.name for label in data.categories()[datumaro.AnnotationType.label]]
boxes = [(item.media.size[::-1], [a for a in item.annotations if a.type.name == "bbox"]) for item in data]
print(json.dumps([[(*size, names[a.label], *map(float, a.points)) for a in own] for size, own in boxes]))
"""


@pytest.mark.skipif(not os.environ.get("MMGROUND_DATUMARO"), reason="tools/check_tools.sh installs Datumaro for this")
@pytest.mark.parametrize("form", ["yolo", "voc", "cvat"])
def test_datumaro_imports_each_image_once_with_its_boxes(label, form, photos, wanted, assert_same):
    (photos / "a.png").rename(photos / "b.png")  # it knows an image by its name without the suffix
    out = label(form, "--all-labels")[1]
    if form == "cvat":  # as in CVAT's own export
        shutil.copytree(photos, out.with_name("images"))
    done = subprocess.run([os.environ["MMGROUND_DATUMARO"], "-c", _DATUMARO, out, form], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    images = json.loads(done.stdout)
    assert len(images) == 4
    assert_same([tuple(box) for boxes in images for box in boxes], wanted, 1.51 if form == "voc" else 0.02)


def test_yolo_has_a_val_split_of_its_own_and_no_key_that_cvat_takes_for_a_subset(label):
    out = label("yolo")[1]
    settings = yaml.safe_load((out / "data.yaml").read_text())
    assert settings == {"train": "images/train", "val": "images/val", "names": dict(enumerate(CLASSES))}
    train, val, whole = ({r["img_path"] for r in read_records(out, split)} for split in ("train", "val", None))
    assert train and val and not train & val and train | val == whole and len(whole) == 4


def test_label_studio_gets_pre_annotations_that_fit_their_interface(label):
    """The fields of https://labelstud.io/guide/predictions."""
    out = label("label-studio")[1]
    view = ElementTree.parse(out.with_suffix(".config.xml"))
    control, names = view.find("RectangleLabels"), [item.get("value") for item in view.iter("Label")]
    assert names == CLASSES and control.get("toName") == view.find("Image").get("name")
    tasks = json.loads(out.read_text())
    assert tasks[2]["data"] == {view.find("Image").get("value")[1:]: "/data/local-files/?d=photos/sub%20folder/a.jpg"}
    for region in (region for task in tasks for region in task["predictions"][0]["result"]):
        value = region["value"]
        assert (region["type"], region["from_name"], region["to_name"]) == (
            "rectanglelabels",
            *map(control.get, ("name", "toName")),
        )
        assert region["original_height"] == 60 and value["rectanglelabels"][0] in names
        assert (
            0 <= value["x"] <= value["x"] + value["width"] <= 100.001 and 0 <= value["y"] + value["height"] <= 100.001
        )


def test_bad_files_are_listed_and_cost_no_other(label, photos, capsys):
    (photos / "cut.jpg").write_bytes((photos / "a.jpg").read_bytes()[:900])
    (photos / "empty.png").touch()
    (photos / "broken.mp4").write_text("no video")
    status, out = label()
    said = capsys.readouterr().err
    assert status == 2 and all(name in said for name in ("cut.jpg", "empty.png", "broken.mp4"))
    assert len(COCO(out).imgs) == 4


def test_corrected_labels_are_not_written_over(label, capsys):
    out = label()[1]
    assert label()[0] == 0
    out.write_text(corrected := out.read_text().replace("circle", "ball"))
    assert label()[0] == 2 and "--overwrite" in capsys.readouterr().err and out.read_text() == corrected


def test_a_video_gives_frames_and_an_annotated_video(label, tmp_path, blocks, boxes_of):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (90, 60))
    for seed in range(10):
        writer.write(np.array(blocks(seed)))
    writer.release()
    status, out = label("coco", "--every", "4", "--pictures", str(tmp_path / "seen"), source=tmp_path / "clip.avi")
    assert status == 0 and boxes_of(out)
    assert [Path(record["img_path"]).name for record in read_records(out)] == [
        f"clip_avi_{n:06}.jpg" for n in (0, 4, 8)
    ]
    assert cv2.VideoCapture(str(tmp_path / "seen/clip.avi.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    out = label("cvat", "--every", "4", source=tmp_path / "clip.avi")[1]
    assert [item.get("id") for item in ElementTree.parse(out).iter("image")] == ["0", "4", "8"]  # CVAT's frames


@pytest.mark.parametrize("count", [120, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_killed_run_goes_on_to_the_file_of_a_whole_one(label, photos, model_folder, blocks, tmp_path, capsys, count):
    for seed in range(4, count):
        blocks(seed).save(photos / f"{seed}.jpg")
    out = label()[1]
    whole = out.read_bytes()
    out.unlink()
    command = [sys.executable, "-m", "mmground", "label", photos, "--model", model_folder, "--out", out]
    partial = Path(f"{out}.partial")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (partial.exists() and partial.read_bytes().count(b"\n") > count / 3):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not out.exists()
    assert label()[0] == 0 and "from an earlier run" in capsys.readouterr().out
    assert out.read_bytes() == whole and not partial.exists()


def test_the_default_model_gives_a_cup_one_class_and_keeps_the_saucer_around_it(open_model, tmp_path, monkeypatch):
    monkeypatch.setattr("mmground.toolkit.cli.label.load_any_inferencer", lambda *_, **__: open_model)
    Image.fromarray(data.coffee()).save(photo := tmp_path / "coffee.png")
    out = tmp_path / "l.json"
    assert main(["label", str(photo), "--classes", "cup", "mug", "saucer", "spoon", "--out", str(out)]) == 0
    labels = COCO(out)
    found = sorted(labels.cats[item["category_id"]]["name"] for item in labels.anns.values())
    assert found in (["cup", "saucer", "spoon"], ["mug", "saucer", "spoon"])
