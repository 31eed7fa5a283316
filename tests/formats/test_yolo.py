"""YOLO data as Ultralytics, Darknet and CVAT lay it out."""

from pathlib import Path

import pytest

from mmground.errors import GroundingError
from mmground.formats import read_records

ROW, BOX = "1 0.5 0.5 0.2 0.5", (90, 60, "dog", 36, 15, 54, 45)
NAMES, SPLITS = "names: [cat, dog]\n", "train: images/train\nval: images/val\n"


def pairs(home=""):
    parts = ("train/a", "val/b")
    return {f"{home}images/{p}.jpg": None for p in parts} | {f"{home}labels/{p}.txt": ROW for p in parts}


def images_of(root, *arguments):
    return [Path(record["img_path"]).relative_to(root).as_posix() for record in read_records(*arguments)]


@pytest.mark.parametrize(("shape", "points"), [("[2, 3]", "0.1 0.1 2 0.9 0.9 1"), ("[3, 2]", "0 0 0.1 0.1 1 1")])
def test_a_pose_row_gives_its_first_four_numbers(tree, boxes_of, shape, points):
    root = tree({**pairs(), "labels/val/b.txt": f"{ROW} {points}", "data.yaml": f"{SPLITS}{NAMES}kpt_shape: {shape}"})
    assert boxes_of(root, "val") == [BOX]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"classes.txt": "cat\n\ndog\nbird\n"}, "classes.txt, line 2: .*blank line"),
        ({"data.yaml": f"nc: 3\n{NAMES}"}, '"nc" is 3'),
        ({"data.yaml": NAMES, "a.txt": f"{ROW} 0.1 0.1 2 0.9 0.9 2"}, "kpt_shape"),
        ({"data.yaml": f"{NAMES}train: .", "c.jpg": None, "C (1).txt": ROW}, r"C \(1\).txt: the label has no image"),
    ],
)
def test_what_is_ambiguous_is_refused(tree, files, cause):
    with pytest.raises(GroundingError, match=cause):
        read_records(tree({"a.jpg": None, "a.txt": ROW, **files}))


def test_a_label_without_an_image_is_named_and_a_repeated_row_counts_once(tree, boxes_of):
    root = tree(
        {**pairs(), "labels/val/gone.txt": ROW, "data.yaml": SPLITS + NAMES, "labels/val/b.txt": f"{ROW}\n" * 2}
    )
    assert "gone.txt: the label has no image" in " ".join(read_records(root, "val").notes)
    assert boxes_of(root, "val") == [BOX]


@pytest.mark.parametrize("path", ["real", "../real", "{root}/real"])
def test_a_valid_path_counts_before_the_folders_beside_the_file(tree, tmp_path, path):
    home = "own/" if ".." in path else ""
    root = tree(
        {**pairs("real/"), **pairs(home), f"{home}data.yaml": f"path: {path}\n".format(root=tmp_path) + SPLITS + NAMES}
    )
    assert images_of(root, root / home / "data.yaml", "train") == ["real/images/train/a.jpg"]


@pytest.mark.parametrize("place", ["far/images/val", "far/val", "far"])
@pytest.mark.parametrize("given", ["images/val", "val.txt"])
def test_images_elsewhere_with_splits(tree, place, given):
    labels = {name: row for name, row in pairs("set/").items() if row}
    settings = {"set/data.yaml": f"train: images/train\nval: {given}\n{NAMES}", "set/val.txt": "./images/val/b.jpg"}
    root = tree({**labels, **settings, f"{place}/b.jpg": None, f"{place.replace('val', 'train')}/a.jpg": None})
    assert images_of(root, root / "set", "val", root / "far") == [f"{place}/b.jpg"]


@pytest.mark.parametrize("line", ["./images/val/b.jpg", "images/val/b.jpg", r"C:\old\sub\images\val\b.jpg"])
def test_a_lists_lines_are_relative_to_the_list(tree, line):
    root = tree(
        {**pairs("sub/"), "sub/val.txt": line, "data.yaml": f"train: sub/images/train\nval: sub/val.txt\n{NAMES}"}
    )
    assert images_of(root, root, "val") == ["sub/images/val/b.jpg"]


@pytest.mark.parametrize("test", ["images/test", "../test/images", "test.txt"])
def test_an_absent_test_folder_matters_only_when_it_is_asked_for(tree, test):
    root = tree({**pairs(), "data.yaml": f"train: images/train\nval: images/train\ntest: {test}\n{NAMES}"})
    assert images_of(root, root) == ["images/train/a.jpg"]
    with pytest.raises(GroundingError, match="do not exist"):
        read_records(root, "test")


def test_roboflows_paths_and_darknet_labels(tree, boxes_of):
    files = {f"{split}/images/a.jpg": None for split in ("train", "valid")}
    files |= {f"{split}/labels/a.txt": ROW for split in ("train", "valid")}
    root = tree({**files, "data.yaml": f"train: ../train/images\nval: ../valid/images\n{NAMES}"})
    assert images_of(root, root, "val") == ["valid/images/a.jpg"]
    tree({"dark/a.jpg": None, "dark/a.txt": ROW, "dark/_darknet.labels": "cat\ndog"})
    assert boxes_of(root / "dark/_darknet.labels") == [BOX]


def test_linked_folders_are_followed_once(tree):
    root = tree(
        {"set/classes.txt": "cat\ndog", "set/a.jpg": None, "set/a.txt": ROW, "far/b.jpg": None, "far/b.txt": ROW}
    )
    (root / "set/day2").symlink_to(root / "far")
    (root / "far/back").symlink_to(root / "set")
    assert images_of(root, root / "set") == ["set/a.jpg", "set/day2/b.jpg"]
