"""Reading what labelling tools write."""

import json
import shutil

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmground import GroundingError
from mmground.formats import read_records
from mmground.toolkit.cli import main


@pytest.mark.parametrize("form", ["voc", "cvat.xml", "labelme", "yolo"])
def test_five_tools_give_the_same_43_boxes(real_data, form, boxes_of, assert_same):
    wanted = boxes_of(real_data / "labelling_tools/coco.json")
    assert (len(wanted), len({row[2] for row in wanted})) == (43, 12)
    assert_same(boxes_of(real_data / "labelling_tools" / form), wanted, 1)


def test_bccd_has_its_known_counts(real_data):
    for split, counts in {"train": (205, 2805), "val": (87, 1138), "test": (72, 945)}.items():
        records = read_records(real_data / "BCCD", split)
        assert (len(records), sum(len(record["instances"]) for record in records)) == counts


def coco_file(path, categories, name="a.jpg"):
    image = {"id": 0, "file_name": name, "width": 90, "height": 60}
    box = {"id": 0, "image_id": 0, "category_id": 2, "bbox": [10, 20, 30, 5], "iscrowd": 0}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": [image], "annotations": [box], "categories": categories}))


def test_roboflows_layout_without_its_parent_category(tmp_path, blocks, boxes_of):
    names = [("pets", "none"), ("cat", "pets"), ("dog", "pets")]
    for split in ("train", "valid"):
        categories = [{"id": n, "name": name, "supercategory": parent} for n, (name, parent) in enumerate(names)]
        coco_file(tmp_path / split / "_annotations.coco.json", categories)
        blocks(0).save(tmp_path / split / "a.jpg")
    assert boxes_of(tmp_path, "val") == [(90, 60, "dog", 10, 20, 40, 25)]
    assert read_records(tmp_path, "train")[0]["text"] == "cat. dog"


def test_cvats_coco_layout(tmp_path, blocks, boxes_of):
    coco_file(tmp_path / "annotations/instances_default.json", [{"id": 2, "name": "dog"}])
    (tmp_path / "images/default").mkdir(parents=True)
    blocks(0).save(tmp_path / "images/default/a.jpg")
    assert boxes_of(tmp_path) == [(90, 60, "dog", 10, 20, 40, 25)]


def test_ultralytics_splits_polygons_and_names_that_yaml_would_take_for_values(tmp_path, blocks, boxes_of):
    for seed, split in enumerate(("train", "val")):
        for kind in ("images", "labels"):
            (tmp_path / kind / split).mkdir(parents=True)
        blocks(seed).save(tmp_path / "images" / split / "a.jpg")
    (tmp_path / "labels/train/a.txt").write_bytes(b"\xef\xbb\xbf1 0.5 0.5 0.2 0.5\r\n\r\n")
    (tmp_path / "labels/val/a.txt").write_text("0 0.1 0.1 0.5 0.2 0.3 0.5\n")
    (tmp_path / "data.yaml").write_text(
        "path: /elsewhere\ntrain: images/train\nval: images/val\nnames: {0: no, 1: 007}"
    )
    assert boxes_of(tmp_path, "train") == [(90, 60, "007", 36, 15, 54, 45)]
    assert boxes_of(tmp_path / "data.yaml", "val") == [(90, 60, "no", 9, 6, 45, 30)]
    assert "read as its bounds" in read_records(tmp_path, "val").notes[0]
    (tmp_path / "labels/val/a.txt").write_text("2 0.5 0.5 0.2 0.5\n")
    with pytest.raises(GroundingError, match=r"a\.txt.*line 1.*class 2"):
        read_records(tmp_path, "val")


def test_rotated_boxes_become_their_bounds(tmp_path, blocks, boxes_of, assert_same):
    blocks(0, (100, 50)).save(tmp_path / "a.jpg")
    box = '<box label="cat" xtl="30" ytl="20" xbr="70" ybr="30" rotation="90"/><points label="eye" points="1,2"/>'
    (tmp_path / "c.xml").write_text(
        f'<annotations><image name="a.jpg" width="100" height="50">{box}</image></annotations>'
    )
    assert_same(boxes_of(tmp_path / "c.xml"), [(100, 50, "cat", 45, 5, 55, 45)], 1e-6)
    assert len(read_records(tmp_path / "c.xml").notes) == 2

    value = {"x": 50, "y": 10, "width": 20, "height": 20, "rotation": 90, "rectanglelabels": ["cat"]}  # about x, y
    result = [{"type": "rectanglelabels", "original_width": 100, "original_height": 50, "value": value}]
    task = {"data": {"image": "/data/upload/3/0a1b2c3d-a.jpg"}, "annotations": [{"result": result}]}
    (tmp_path / "s.json").write_text(json.dumps([task]))
    assert_same(boxes_of(tmp_path / "s.json"), [(100, 50, "cat", 40, 5, 50, 25)], 1e-6)


def test_odvg_detection_lines(tmp_path, blocks, boxes_of):
    (tmp_path / "images").mkdir()
    blocks(0).save(tmp_path / "images/a.jpg")
    found = {"instances": [{"bbox": [1, 2, 30, 40], "label": 3, "category": "hot dog"}]}
    (tmp_path / "od.jsonl").write_text(json.dumps({"filename": "a.jpg", "height": 60, "width": 90, "detection": found}))
    assert boxes_of(tmp_path / "od.jsonl") == [(90, 60, "hot dog", 1, 2, 30, 40)]


@pytest.mark.parametrize(
    ("name", "content", "tool"),
    [
        ("via.json", '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator"),
        ("ml.json", '[{"image": "a.jpg", "annotations": [{"label": "a", "coordinates": {}}]}]', "Create ML"),
        ("a.csv", "filename,xmin,ymin,xmax,ymax\n", "CSV"),
        ("v.xml", "<annotations><track/></annotations>", "CVAT for video"),
    ],
)
def test_a_known_format_that_is_not_read_is_named(tmp_path, name, content, tool):
    (tmp_path / name).write_text(content)
    with pytest.raises(GroundingError, match=f"{name}: this is .?{tool}"):
        read_records(tmp_path / name)


@pytest.mark.parametrize("seed", range(2))
def test_box_ap_is_that_of_pycocotools(real_data, tmp_path, capsys, seed):
    """On COCO's own labels, with crowds and images that have no box."""
    path = shutil.copy(next((real_data / "formats/coco").rglob("*.json")), tmp_path)
    truth, rng, lines, found = COCO(path), np.random.default_rng(seed), [], []
    categories = [category["id"] for category in truth.dataset["categories"]]
    for record in read_records(path):
        items = []
        for item in truth.imgToAnns[record["img_id"]] * 3:
            x, y, width, height = (np.array(item["bbox"]) * rng.uniform(0.85, 1.15, 4)).tolist()
            category, score = item["category_id"] if rng.random() < 0.8 else categories[0], rng.random()
            found.append(
                {"image_id": item["image_id"], "category_id": category, "bbox": [x, y, width, height], "score": score}
            )
            spans = record["tokens_positive"][categories.index(category)]
            items.append({"box": [x, y, x + width, y + height], "score": score, "spans": spans})
        lines.append(json.dumps({"id": record["img_id"], "uses_given_phrases": True, "predictions": items}))
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    theirs = COCOeval(truth, truth.loadRes(found), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize(), capsys.readouterr()
    assert main(["eval", str(path), str(tmp_path / "p.jsonl"), "--json"]) == 0
    ours = json.loads(capsys.readouterr().out)
    assert [ours["bbox/AP"], ours["bbox/AP50"]] == pytest.approx(100 * theirs.stats[:2], abs=1e-6)
    assert ours["bbox/AP/person"] == pytest.approx(100 * theirs.eval["precision"][:, :, 0, 0, 2].mean(), abs=1e-6)
