"""What CVAT, Label Studio and others really export. The fields follow those tools' documentation and source."""

import json
import ntpath
import os
import subprocess
import sys

import pytest

from mmground.errors import GroundingError
from mmground.formats import jsonl, read_records

CORNERS = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>25</ymax></bndbox>"
CAT = (90, 60, "cat", 10, 20, 40, 25)


def coco(*annotations, name="cat", image=(), **more):
    base = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 5]}
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 90, "height": 60, **dict(image)}],
        "categories": [{"id": 1, "name": name}],
        "annotations": [{"id": number, **base, **own} for number, own in enumerate(annotations or [{}])],
        **more,
    }


def test_cvats_masks_are_things_and_its_rotated_boxes_their_bounds(tree):
    mask = {"iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [60, 90]}}
    turned = {"bbox": [60, 45, 80, 10], "segmentation": [], "attributes": {"occluded": False, "rotation": 90.0}}
    root = tree({"c.json": coco({**mask, "attributes": {"occluded": False}}, mask, turned)})
    instances = read_records(root / "c.json")[0]["instances"]
    assert [item["ignore_flag"] for item in instances] == [0, 1, 0]
    assert instances[2]["bbox"] == [95, 10, 105, 90]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (coco(image={"caption": "a cat on a mat"}), "cat"),
        (coco({"file_name": "a.jpg"}), "cat"),
        (coco(name=7), "7"),
        (coco(name=" hot dog "), "hot dog"),
        (coco(image={"file_name": ".\\a.jpg"}), "cat"),
    ],
)
def test_coco_with_other_fields_and_names(tree, boxes_of, content, name):
    assert boxes_of(tree({"a.jpg": None, "c.json": content}) / "c.json") == [(90, 60, name, 10, 20, 40, 25)]


def test_label_studios_coco_of_a_turned_photograph(tree):
    """It gives the stored size, boxes in the turned frame, and polygons as fractions of that frame times that size."""
    polygon = {"bbox": [45, 30, 45, 30], "segmentation": [[45, 30, 90, 30, 90, 60]]}
    content = coco({}, polygon, image={"file_name": "../upload/1/a.jpg"}, info={"contributor": "Label Studio"})
    root = tree({"images/a.jpg": 6, "result.json": content, "other.json": coco({"bbox": [10, 70, 30, 5]})})
    (record,) = read_records(root / "result.json")
    assert (record["width"], record["height"], record["img_path"]) == (60, 90, str(root / "images/a.jpg"))
    assert [item["bbox"] for item in record["instances"]] == [[10, 20, 40, 25], [30, 45, 60, 90]]
    assert read_records(root / "other.json")[0]["width"] == 60


def region(name):
    value = {"x": 10, "y": 50, "width": 50, "height": 25, "rectanglelabels": [name]}
    return {"original_width": 90, "original_height": 60, **value}


def test_json_min_with_two_annotators_gives_the_latest(tree, boxes_of):
    entries = [
        {
            "id": 1,
            "image": "/data/a.jpg",
            "label": [region(name)],
            "annotation_id": day,
            "updated_at": f"2024-01-0{day}",
        }
        for name, day in (("dog", 2), ("cat", 1))
    ]
    assert boxes_of(tree({"a.jpg": None, "s.json": entries}) / "s.json") == [(90, 60, "dog", 9, 30, 54, 45)]


def test_tasks_that_nobody_annotated_are_left_out_and_counted(tree):
    result = [{"result": [{**region("cat"), "value": region("cat")}]}]
    kinds = {"a": "annotations", "b": "predictions", "c": "drafts"}
    tasks = [{"data": {"image": f"{name}.jpg"}, key: result} for name, key in kinds.items()]
    root = tree({"s.json": tasks, "none.json": tasks[1:]})
    records = read_records(root / "s.json")
    assert [record["img_id"] for record in records] == ["a.jpg"] and "2 tasks that nobody" in records.notes[0]
    with pytest.raises(GroundingError, match="2 tasks that nobody annotated"):
        read_records(root / "none.json")


def test_a_brush_mask_is_not_taken_for_nothing(tree):
    result = [{"original_width": 90, "original_height": 60, "value": {"rle": [0, 1], "brushlabels": ["cat"]}}]
    with pytest.raises(GroundingError, match="brush masks"):
        read_records(tree({"s.json": [{"data": {"image": "a.jpg"}, "annotations": [{"result": result}]}]}))


@pytest.mark.parametrize(
    ("around", "declared", "encoding"),
    [
        ("<objects>{}</objects>", "utf-8", "utf-8"),
        ("{}", "utf-16", "utf-16"),
        ("{}", "utf-8", "utf-16"),
        ("{}", "utf-16", "utf-16-be"),
    ],
)
def test_voc_with_a_wrapper_or_in_utf_16(tree, boxes_of, around, declared, encoding):
    objects = around.format(f"<object><name>cat</name>{CORNERS}</object>")
    xml = f'<?xml version="1.0" encoding="{declared}"?>\n<annotation>{objects}</annotation>'
    root = tree({"a.jpg": None, "a.xml": xml.encode(encoding)})
    assert boxes_of(root) == boxes_of(root / "a.xml") == [CAT]


def test_boxes_that_fit_only_the_unturned_frame_are_refused(tree):
    line = {"image": "a.jpg", "text": "cat", "phrases": [{"text": "cat", "boxes": [[50, 10, 85, 40]]}]}
    with pytest.raises(GroundingError, match="fit only its unrotated frame"):
        read_records(tree({"a.jpg": 6, "d.jsonl": line}))


def test_two_thousand_classes(tree):
    names = [f"class number {number}" for number in range(2000)]
    content = {**coco(), "categories": [{"id": number, "name": name} for number, name in enumerate(names)]}
    root = tree({"c.json": content})
    (record,) = read_records(root / "c.json")
    tree({"d.jsonl": jsonl.to_line(record, root) | {"class_list": True}})
    assert list(read_records(root / "d.jsonl").source.classes) == names


def test_an_image_on_another_windows_drive_gets_its_whole_path(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("D:/photos/a.jpg", "C:/out"))
    assert jsonl.relative_image({"img_path": str(tmp_path / "a.jpg")}, tmp_path / "out") == str(tmp_path / "a.jpg")


def test_names_beyond_ascii_are_found_under_an_ascii_locale(tree):
    """In a Python program, which unlike the commands cannot restart itself in UTF-8 mode."""
    line = {"id": "café", "image": "café.jpg", "text": "猫", "class_list": True, "phrases": [{"text": "猫"}]}
    files = {
        **{f"{folder}/café.jpg": None for folder in ("jsonl", "coco/é", "voc/JPEGImages", "yolo")},
        "jsonl/d.jsonl": line,
        "coco/c.json": coco(name="猫", image={"id": 1, "file_name": "café.jpg"}, info={"image_folder": "é"}),
        "voc/Annotations/café.xml": f"<annotation><object><name>猫</name>{CORNERS}</object></annotation>",
        "voc/ImageSets/Main/train.txt": "café",
        **{"yolo/café.txt": "0 0.5 0.5 0.2 0.2", "yolo/train.txt": "./café.jpg", "yolo/obj.names": "猫"},
    }
    program = (
        "import json, pathlib; from mmground.formats.audit import audit, Source\n"
        "parts = {'jsonl': None, 'coco': None, 'voc': 'train', 'yolo': 'train'}.items()\n"
        "reports = [audit(Source(pathlib.Path(name), split)) for name, split in parts]\n"
        "print(json.dumps([[r.classes, r.images_checked, list(map(str, r.problems))] for r in reports]))"
    )
    locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", program], cwd=tree(files), env=locale, capture_output=True, text=True)
    assert json.loads(done.stdout or "null") == [[["猫"], True, []]] * 4, done.stderr
