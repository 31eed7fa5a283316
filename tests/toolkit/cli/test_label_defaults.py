"""What `mmground label` keeps: of the model's boxes, and of the user's files. A stand-in gives known boxes."""

import json
import ntpath
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import cv2
import numpy as np
import pytest
from PIL import Image

from mmground.errors import GroundingError, ImageError
from mmground.formats import read_records
from mmground.formats.predictions import Predictions
from mmground.toolkit.cli import main
from mmground.toolkit.inference.base import Inferencer
from mmground.toolkit.inference.requests import Photo, class_request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.labeling.image_groups import video_frame
from mmground.utils.images import read_rgb
from mmground.visualization.file_names import save_picture

OUT = {"coco": "l.json", "yolo": "yolo", "voc": "voc", "label-studio": "s.json", "cvat": "c.xml", "jsonl": "l.jsonl"}


class KnownBoxes(Inferencer):
    """Gives every image `boxes`: rows of class number, score and box."""

    score_threshold, classes = 0.3, None

    def __init__(self):
        self.boxes, self.asked, self.is_interrupted = [(0, 0.9, [10, 10, 50, 50])], 0, False

    def key(self):
        return "known"

    def forward(self, requests):
        if self.is_interrupted and self.asked:
            raise KeyboardInterrupt
        self.asked += len(requests)
        labels, scores, boxes = map(np.array, zip(*self.boxes, strict=True))
        found = Predictions(0, boxes.astype(float), scores, [requests[0].phrases[n] for n in labels])
        return [Result(request, found, {"ori_shape": request.photo.rgb.shape[:2]}) for request in requests]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch, blocks):
    monkeypatch.chdir(tmp_path)
    Path("pd").mkdir()
    for seed in (1, 2, 3):
        blocks(seed).save(f"pd/IMG_{seed}.jpg")
    known = KnownBoxes()
    monkeypatch.setattr("mmground.toolkit.cli.label.load_any_inferencer", lambda *_, **__: known)
    return known


def label(*options, form="coco", classes=("person", "car"), source="pd"):
    return main(["label", source, "--classes", *classes, "--format", form, "--out", OUT[form], *options])


def files():
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def annotations():
    return json.loads(Path("l.json").read_text())["annotations"]


def film(path, blocks, first=0):
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 10, (90, 60))
    for seed in range(first, first + 6):
        writer.write(np.array(blocks(seed)))
    writer.release()


@pytest.mark.parametrize(
    ("count", "score", "threshold", "kept"),
    [(120, 0.5, "0.3", 120), (700, 0.1, "0.05", 700), (700, 0.1, "0", 300), (700, 0.5, "0", 700)],
)
def test_no_box_over_the_threshold_is_dropped(model, capsys, count, score, threshold, kept):
    model.boxes = [(0, score, [2 * (n % 40), 3 * (n // 40), 2 * (n % 40) + 2, 3 * (n // 40) + 2]) for n in range(count)]
    assert label("--threshold", threshold) == 0
    assert len(annotations()) == 3 * kept
    assert ("keeps its best 300 boxes" in capsys.readouterr().out) == (kept < count)


def test_an_object_gets_its_best_class_unless_all_are_asked_for(model):
    model.boxes = [(1, 0.8, [10, 10, 50, 50]), (0, 0.7, [10, 11, 50, 50]), (0, 0.6, [20, 20, 30, 40])]
    for options, scores in [((), [0.8, 0.6]), (["--all-labels"], [0.8, 0.7, 0.6])]:
        assert label(*options, classes=("cup", "mug")) == 0
        assert [item["score"] for item in annotations()] == 3 * scores


def test_a_class_without_a_box_says_why(model, capsys):
    model.boxes = [(1, 0.8, [10, 10, 50, 50]), (0, 0.56, [10, 11, 50, 50]), (2, 0.2999, [60, 20, 80, 40])]
    for options in ([], ["--track"]):
        assert label(*options, classes=("ship", "boat", "buoy")) == 0
        assert capsys.readouterr().out.splitlines()[-2:] == [
            '  ship: none; the best score is 0.56, but "boat" took that box',
            "  buoy: none; the best score is 0.29",
        ]


def test_every_chooses_among_the_images_of_a_folder(model, blocks):
    Path("seq").mkdir()
    for number in range(1, 13):
        blocks(number).save(f"seq/f{number}.png")
    assert label("--every", "5", source="seq") == 0 and model.asked == 3
    images = json.loads(Path("l.json").read_text())["images"]
    assert [(image["file_name"], image["frame"]) for image in images] == [("f1.png", 1), ("f6.png", 6), ("f11.png", 11)]


@pytest.mark.parametrize("name", ["scan.tif", "loop.gif"])
def test_pages_are_labelled_as_frames(name, blocks, capsys):
    pages = [blocks(seed) for seed in range(5)]
    pages[0].save(name, save_all=True, append_images=pages[1:], duration=100)
    assert label("--every", "2", "--pictures", "seen", source=name) == 0
    paths = [record["img_path"] for record in read_records("l.json")]
    assert [video_frame(path) for path in paths] == [(name.replace(".", "_"), number) for number in (0, 2, 4)]
    for path, page in zip(paths, pages[::2], strict=True):
        assert np.median(np.abs(read_rgb(path).astype(int) - page)) < 5  # a frame is a JPEG file
    Path("mine.jsonl").write_text(json.dumps({"image": name, "text": "a page"}))
    assert main(["check-data", "mine.jsonl", "--strict"]) == 1 and "1 several_pages" in capsys.readouterr().out


def test_the_copy_of_a_16_bit_image_shows_what_the_model_saw(blocks):
    Image.fromarray(np.linspace(29315, 30815, 5400).reshape(60, 90).astype(np.uint16)).save("pd/heat.png")
    cv2.imwrite("pd/deep.png", np.array(blocks(0), np.uint16) * 16)
    assert label(form="voc") == 0
    for name in ("heat.png", "deep.png"):
        assert np.array_equal(cv2.imread(f"voc/JPEGImages/{name}")[..., ::-1], read_rgb(f"pd/{name}"))


@pytest.mark.parametrize("form", OUT)
def test_corrections_outlive_an_interruption_and_a_restart(model, form, capsys):
    assert label(form=form) == 0
    model.is_interrupted, model.asked = True, 0
    assert label("--batch-size", "1", form=form) == 130
    model.is_interrupted, model.asked = False, 0
    edited = next(Path(OUT[form]).rglob("IMG_2.[tx]*")) if form in ("yolo", "voc") else Path(OUT[form])
    edited.write_text("corrected")
    before = files()
    assert label(form=form) == label("--restart", form=form) == 2
    assert f"{edited}: this file was changed" in capsys.readouterr().err
    assert files() == before and not model.asked
    assert label("--overwrite", form=form) == 0 and model.asked == 2 and edited.read_text() != "corrected"


def test_deleting_wrong_labels_is_a_correction_too(capsys):
    assert label(form="yolo") == 0
    next(Path("yolo").rglob("IMG_2.txt")).unlink()
    assert label(form="yolo") == 2 and "IMG_2.txt: this file was deleted" in capsys.readouterr().err
    for path in Path("yolo").rglob("[!.]*.*"):
        path.unlink()
    assert label(form="yolo") == 0


@pytest.mark.parametrize("form", OUT)
def test_labels_without_a_record_may_be_corrected_ones(form):
    assert label(form=form) == 0
    for record in Path().rglob(".*mmground*"):  # as 0.1.0 left them, or a copy
        record.unlink()
    Path(f"{OUT[form]}.partial").touch()
    before = files()
    assert label(form=form, classes=["dog"]) == 2 and files() == before


@pytest.mark.parametrize("options", [(), ["--overwrite"]])
def test_a_drawing_never_replaces_a_photograph(model, blocks, options, capsys):
    Path("pd/day2").mkdir()
    blocks(9).save("pd/day2/IMG_1.jpg")
    before = files()
    assert label("--pictures", "pd/day2", *options) == 2
    assert "IMG_1.jpg: this is an input" in capsys.readouterr().err and files() == before and not model.asked


def test_drawings_and_copies_among_the_photographs_are_not_labelled(capsys):
    for _ in range(2):
        assert label("--pictures", "pd/seen", "--out", "pd/yolo", form="yolo") == 0
    assert label() == 0 and len(annotations()) == 3
    assert (
        names("pd/seen")
        == sorted(path.name for path in Path("pd/yolo").rglob("*.jpg"))
        == ["IMG_1.jpg", "IMG_2.jpg", "IMG_3.jpg"]
    )


@pytest.mark.parametrize(
    ("form", "mine"),
    [
        ("yolo", "yolo/images/IMG_1.jpg"),
        ("yolo", "yolo/images/other.jpg"),
        ("yolo", "yolo/labels/train/other.txt"),
        ("yolo", "yolo/Annotations/other.xml"),
        ("voc", "voc/JPEGImages/IMG_3.jpg"),
        ("label-studio", "s.config.xml"),
        ("coco", "seen/IMG_2.jpg"),
        ("coco", "l.json.partial"),
        ("coco", "l_frames/clip_avi_000002.jpg"),
    ],
)
def test_a_file_of_the_users_is_in_the_way(model, blocks, form, mine, capsys):
    film("pd/clip.avi", blocks)
    Path(mine).parent.mkdir(parents=True, exist_ok=True)
    Path(mine).write_text("mine")
    before = files()
    assert label("--pictures", "seen", "--restart", form=form) == 2
    assert f"{mine}: " in capsys.readouterr().err and files() == before and not model.asked


def test_overwriting_deletes_no_photograph_of_the_users(blocks, capsys):
    Path("yolo/images").mkdir(parents=True)
    blocks(9).save("yolo/images/mine.jpg")
    assert label("--overwrite", form="yolo") == 0
    assert "mine.jpg" in names("yolo/images") and "mine.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["yolo", "voc"])
def test_a_copy_is_replaced_or_deleted_only_with_overwrite(model, form, blocks, capsys):
    assert label("--pictures", "seen", form=form) == 0
    copies = {path: content for path, content in files().items() if not path.startswith("pd/")}
    model.asked = 0
    for fate, change in (("replaced", blocks(9).save), ("deleted", os.unlink)):
        change("pd/IMG_2.jpg")
        assert label("--pictures", "seen", form=form) == 2
        assert f"IMG_2.jpg: corrected labels may point at this image, which would be {fate}" in capsys.readouterr().err
        assert copies.items() <= files().items() and not model.asked
    assert label("--pictures", "seen", "--overwrite", form=form) == 0
    assert not list(Path().rglob("IMG_2*")) and len(read_records(form)) == 2


def test_a_copy_that_would_move_or_lose_its_format_is_refused_before_the_model_runs(model, blocks, capsys):
    Path("films").mkdir()
    film("films/a.avi", blocks)
    assert label(source="films", form="yolo") == label(source="films", form="yolo") == 0 and names("yolo/images/val")
    model.asked = 0
    assert label("--out", "yolo", source="films", form="voc") == 2
    film("films/b.avi", blocks, 10)  # two videos are not cut into stretches, so all of the first goes to train
    assert label(source="films", form="yolo") == 2
    assert capsys.readouterr().err.count("which would be deleted") == 2 and not model.asked


@pytest.mark.parametrize(
    ("error", "labelled"), [(ImageError("it is too dark"), 2), (GroundingError("pd/IMG_2.jpg is a bad class"), 0)]
)
def test_the_type_of_an_error_says_whether_the_other_images_go_on(model, monkeypatch, capsys, error, labelled):
    def forward(requests):
        if any("IMG_2" in request.photo.name for request in requests):
            raise error
        return KnownBoxes.forward(model, requests)

    monkeypatch.setattr(model, "forward", forward)
    assert label() == 2 and str(error) in capsys.readouterr().err
    assert (len(annotations()) if Path("l.json").exists() else 0) == labelled


def test_a_run_that_goes_on_reports_and_draws_as_a_whole_one(model, capsys):
    model.boxes = [(1, 0.8, [10, 10, 50, 50]), (0, 0.56, [10, 11, 50, 50]), (2, 0.2999, [60, 20, 80, 40])]
    options, classes = ("--batch-size", "1", "--pictures", "seen"), ("ship", "boat", "buoy")
    assert label(*options, classes=classes) == 0
    whole, said = files(), capsys.readouterr().out
    model.is_interrupted, model.asked = True, 0
    assert label(*options, classes=classes) == 130
    model.is_interrupted = False
    assert label(*options, classes=classes) == 0 and model.asked == 3 and files() == whole
    assert capsys.readouterr().out.replace(", 1 of them from an earlier run,", "") == said


def test_a_picture_is_the_one_that_the_inferencer_draws(model):
    assert label("--pictures", "seen") == 0
    (result,) = model.stream([class_request(Photo("pd/IMG_1.jpg"), {"person": "person", "car": "car"})])
    assert save_picture(result.draw(steady=True), "wanted.jpg").read_bytes() == Path("seen/IMG_1.jpg").read_bytes()


def test_another_format_in_the_same_place_leaves_nothing_behind():
    assert label(form="yolo") == label("--out", "yolo", "--overwrite", form="voc") == 0
    assert names("yolo") == ["Annotations", "ImageSets", "JPEGImages", "classes.txt", "dataset_meta.json"]
    assert label(form="label-studio") == label("--out", "s.json") == 0
    assert names(".") == ["pd", "s.json", "yolo"]


def test_a_copy_keeps_its_split_when_photographs_are_added(blocks):
    val = set()
    for first in (4, 5, 6, 20):
        for seed in range(first, first + 1 + 9 * (first == 20)):
            blocks(seed).save(f"pd/IMG_{seed}.jpg")
        assert label(form="yolo") == 0 and val <= (val := set(names("yolo/images/val")))


@pytest.mark.parametrize("form", ["coco", "jsonl", "cvat", "label-studio"])
@pytest.mark.parametrize(("week2", "status"), [("week2/cam.avi", 2), ("week2/gate.avi", 0), ("pd", 0)])
def test_corrections_under_another_name_keep_their_frames(model, blocks, form, week2, status, capsys):
    for folder in ("week1", "week2"):
        Path(folder).mkdir()
    for first, video in enumerate(["week1/cam.avi", "week2/cam.avi", "week2/gate.avi"]):
        film(video, blocks, 10 * first)
    assert label(source="week1/cam.avi", form=form) == 0
    draft = Path(OUT[form]).read_bytes()
    corrected = shutil.copy(as_corrected(form), f"corrected{Path(OUT[form]).suffix}")
    Path(OUT[form]).write_bytes(draft)
    pixels = {record["img_path"]: Path(record["img_path"]).read_bytes() for record in read_records(corrected)}
    model.asked = 0
    assert label(source=week2, form=form) == label(source=week2, form=form) == status
    assert len(pixels) == 6 and pixels == {path: Path(path).read_bytes() for path in pixels}
    said = capsys.readouterr().err
    assert ("cam_avi_000000.jpg: corrected labels may point at" in said) == (status == 2) == (not model.asked)
    assert ("6 other images stay" in said) == ("gate" in week2)
    assert label("--overwrite", source=week2, form=form) == 0
    assert not any(Path(path).exists() and Path(path).read_bytes() == old for path, old in pixels.items())
    if "gate" in week2:
        assert main(["check-data", corrected, "--strict"]) == 1 and "6 missing_image" in capsys.readouterr().out


def test_old_frames_go_with_overwrite_unless_other_labels_show_them(blocks):
    film("clip.avi", blocks)
    assert label(source="clip.avi") == label("--every", "2", source="clip.avi") == 0 and len(names("l_frames")) == 6
    assert label("--every", "2", "--overwrite", source="clip.avi") == 0
    assert names("l_frames") == [f"clip_avi_00000{n}.jpg" for n in (0, 2, 4)]
    assert label("--every", "3", source="clip.avi", form="jsonl") == 0
    assert label("--every", "5", "--overwrite", source="clip.avi") == 0
    assert names("l_frames") == [f"clip_avi_00000{n}.jpg" for n in (0, 3, 5)]


def test_an_interrupted_run_leaves_the_frames_of_the_old_labels(model, blocks):
    film("clip.avi", blocks)
    assert label(source="clip.avi") == 0
    film("clip.avi", blocks, 10)
    before, model.is_interrupted = files(), True
    assert label("--overwrite", source="clip.avi") == 130 and files() == before


def test_files_of_like_names_keep_their_own_frames_and_pictures(blocks):
    film("pd/a.b.avi", blocks)
    film("pd/a_b.avi", blocks, 10)
    blocks(7).save("pd/x.png")
    blocks(8).save("pd/x.png.jpg")
    assert label("--pictures", "seen", form="yolo") == 0
    assert (len(names("yolo_frames")), len(names("seen")), len([*Path("yolo").rglob("*.txt")])) == (12, 7, 17)


def test_if_no_file_can_be_read_the_old_labels_stay(capsys):
    assert label("--pictures", "seen", form="yolo") == 0
    for path in Path("pd").iterdir():
        path.write_text("no image")
    before = files()
    assert label("--pictures", "seen", form="yolo") == 2
    assert "IMG_3.jpg" in capsys.readouterr().err and files() == before


@pytest.mark.parametrize("form", ["yolo", "voc"])
def test_a_copy_is_upright_for_a_tool_that_ignores_exif(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 90)).save("pd/turned.jpg", exif=exif)
    assert label(form=form) == 0
    with Image.open(next(Path(form).rglob("turned.jpg"))) as image:
        assert image.size == (90, 60) and 0x0112 not in image.getexif()
    assert next(Path(form).rglob("IMG_1.jpg")).read_bytes() == Path("pd/IMG_1.jpg").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
@pytest.mark.parametrize("name", [b"caf\xe9.jpg", b"a\x01.jpg"])
def test_a_name_that_cannot_be_stored_is_listed(name, capsys):
    shutil.copy("pd/IMG_1.jpg", os.fsdecode(b"pd/" + name))
    assert label(form="cvat") == 2 and "rename the file" in capsys.readouterr().err
    assert len(read_records("c.xml")) == 3


def as_corrected(form):
    """Label Studio's tasks count as data once somebody has accepted their predictions."""
    if form == "label-studio":
        Path(OUT[form]).write_text(Path(OUT[form]).read_text().replace('"predictions"', '"annotations"'))
    return OUT[form]


@pytest.mark.parametrize("form", OUT)
def test_photographs_on_another_drive_than_the_labels(form, blocks, monkeypatch, tmp_path):
    def on_drive(path):
        return ("D:" if Path(path).absolute().is_relative_to(tmp_path / "pd") else "C:") + os.path.abspath(path)

    film("pd/clip.avi", blocks)
    monkeypatch.setattr(
        os.path, "relpath", lambda path, start=".": ntpath.relpath(on_drive(path), on_drive(start)).replace("\\", "/")
    )
    assert label("--every", "3", "--pictures", "seen", form=form) == 0
    records = read_records(as_corrected(form))
    assert len({record["img_path"] for record in records if os.path.isfile(record["img_path"])}) == 5


ALL_FORMATS = """
import sys
from mmground.toolkit.cli import main
sys.path.insert(0, sys.argv[1])
import mmground.toolkit.cli.label, test_label_defaults as test
mmground.toolkit.cli.label.load_any_inferencer = lambda *_, **__: test.KnownBoxes()
words = sys.argv[2:]
for form, out in test.OUT.items():
    sys.argv[1:] = [*words, "--format", form, "--out", out]
    assert main() == 0
"""


def test_names_and_classes_stay_text_under_an_ascii_locale():
    Path("pd/IMG_1.jpg").rename("pd/café.jpg")
    locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = ["label", "pd", "--classes", "猫=cat", "--pictures", "vus à"]
    subprocess.run([sys.executable, "-c", ALL_FORMATS, Path(__file__).parent, *words], env=locale, check=True)
    assert "café.jpg" in names("vus à") and "café.jpg" in unquote(Path("s.json").read_text())
    for form in OUT:
        records = read_records(as_corrected(form))
        assert list(records.source.classes) == ["猫"]
        assert "café.jpg" in [Path(record["img_path"]).name for record in records if os.path.isfile(record["img_path"])]
