"""dq-detr-open learns classes: from examples, and in fine-tunes week after week."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from mmground import GroundingError, GroundingInferencer
from mmground.scoring.boxes import box_iou
from mmground.toolkit.cli import main
from mmground.toolkit.finetune import finetune
from mmground.toolkit.finetune.data import read_splits
from mmground.toolkit.finetune.model_selection import tiles_to_try
from mmground.toolkit.inference.exported import ExportedInferencer

COLOURS = {"kip": "red", "zorb": "blue", "wug": "green"}  # names that tell a model nothing


def scene(path, seed, names):
    """A disc for each name, side by side in some order. Returns each name with its box."""
    rng, image, found = np.random.default_rng(seed), Image.new("RGB", (64 * len(names), 96), "white"), []
    for place, name in enumerate(rng.permutation(names)):
        x, y = 64 * place + int(rng.integers(4, 28)), int(rng.integers(4, 60))
        ImageDraw.Draw(image).ellipse(box := [x, y, x + 32, y + 32], COLOURS[name])
        found.append((str(name), box))
    image.save(path)
    return found


def write(path, classes, marks):
    """COCO's format, from the (name, box) pairs of each image."""
    images = [{"id": number, "file_name": name} for number, name in enumerate(marks)]
    boxes = [(number, name, box) for number, own in enumerate(marks.values()) for name, box in own if name in classes]
    annotations = [
        {"id": row, "image_id": number, "category_id": classes.index(name), "bbox": [*box[:2], 32, 32]}
        for row, (number, name, box) in enumerate(boxes)
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    path.write_text(json.dumps({"images": images, "categories": categories, "annotations": annotations}))
    return path


def found(inferencer, image, **options):
    return inferencer(image, **options)["predictions"][0]["predictions"]


def assert_finds(predictions, truth):
    """Each true box once, and nothing else."""
    assert sorted(item["label"] for item in predictions) == sorted(name for name, _ in truth)
    for name, box in truth:
        own = np.array([item["box"] for item in predictions if item["label"] == name])
        assert box_iou(own, np.array([box])).max() > 0.7


def numbers(predictions):
    return pytest.approx([value for item in predictions[:5] for value in (*item["box"], item["score"])], abs=2e-3)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The folder of the photographs, which also has the feature cache of this module."""
    return tmp_path_factory.mktemp("teaching")


@pytest.fixture(scope="module")
def weeks(home):
    """Week 1 shows wugs, which nobody labels until week 2. Week 2's file has no zorb among its classes.

    Zorbs are tuned by another word than their name.
    """
    marks = {f"{n}.png": scene(home / f"{n}.png", n, list(COLOURS)) for n in range(8)}
    first = write(home / "1.json", ["kip", "zorb"], dict(list(marks.items())[:4]))
    second = write(home / "2.json", ["wug", "kip"], dict(list(marks.items())[4:]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMGROUND_CACHE", str(home / "cache"))
        week_1 = finetune(first, home / "one", prompts={"Zorb": "dax"})
        outcomes = week_1, finetune([first, second], home / "two", model=home / "one", prompts={"zorb": "zorb"})
    return outcomes, GroundingInferencer(home / "two", device="cpu"), scene(home / "new.png", 99, list(COLOURS))


def test_a_second_week_adds_a_class_and_keeps_the_others_and_every_other_word(weeks, home, open_model):
    (first, second), tuned, truth = weeks
    assert first.scores["bbox/AP50"].score > 90 > first.scores["bbox/AP50"].baseline
    assert "cross-validation" in first.method and second.scores["bbox/AP50/wug"].score > 90
    assert list(tuned.classes) == ["kip", "zorb", "wug"] == list(tuned.class_thresholds)
    assert_finds(found(tuned, home / "new.png"), truth)
    assert tuned.score_threshold == open_model.score_threshold
    for question in ({"texts": "a ball on the left"}, {"classes": ["ball", "dog"]}):
        before, after = (found(each, home / "new.png", threshold=0, **question) for each in (open_model, tuned))
        assert numbers(before).expected == numbers(after)
    own = [item for item in found(tuned, home / "new.png") if item["label"] == "zorb"]
    assert numbers(found(tuned, home / "new.png", classes=["zorb"])).expected == numbers(own)


def test_a_tuned_class_is_found_by_its_name_in_any_case(weeks, home, tmp_path, monkeypatch, capsys):
    _, tuned, truth = weeks
    assert tuned.classes["zorb"] == "dax" and list(tuned.nms_thresholds) == list(COLOURS)
    zorbs = [("ZORB", box) for name, box in truth if name == "zorb"]
    assert_finds(found(tuned, home / "new.png", classes=["ZORB"]), zorbs)
    assert_finds([{**item, "label": item["phrase"]} for item in found(tuned, home / "new.png", texts="ZORB")], zorbs)
    monkeypatch.setattr("mmground.toolkit.cli.model_options.load_any_inferencer", lambda *_, **__: tuned)
    assert (
        main(["eval", str(write(home / "upper.json", ["ZORB"], {"new.png": zorbs})), "--model", "two", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["bbox/AP50"] == pytest.approx(100)


def test_examples_add_to_the_tuned_classes_as_in_the_manuals_second_week(weeks, home, monkeypatch):
    monkeypatch.setenv("MMGROUND_CACHE", str(home / "cache"))
    monkeypatch.chdir(home)
    marks = [(name.title(), box) for name, box in scene(home / "0.png", 0, list(COLOURS))]
    like = ["--like", str(write(home / "like.json", ["Wug"], {"0.png": marks})), "--save-model", "three"]
    assert main(["label", "new.png", "--model", "one", *like, "--classes", "kip", "zorb", "--out", "draft.json"]) == 0
    draft = json.loads((home / "draft.json").read_text())
    best = {item["category_id"]: item["bbox"][:2] for item in sorted(draft["annotations"], key=lambda a: a["score"])}
    corners = {each["name"].lower(): best[each["id"]] for each in draft["categories"]}
    assert corners == {name: pytest.approx(box[:2], abs=4) for name, box in weeks[2]}
    assert json.loads((home / "three/model.json").read_text())["classes"] == {"kip": "kip", "zorb": "dax", "Wug": "Wug"}
    again = weeks[1].like(write(home / "like.json", ["Zorb"], {"0.png": marks}))
    assert again.classes == {"Zorb": "dax"} and again.model.classes.prompts == weeks[1].model.classes.prompts


def test_the_folder_is_small_and_names_no_path(weeks, home):
    files = [path for path in (home / "two").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 15e6 and (home / "two/run/log.txt") in files
    assert not [path for path in files if str(home).encode() in path.read_bytes()]


def test_before_is_the_true_start(weeks, home, open_model, monkeypatch, capsys):
    monkeypatch.setattr("mmground.toolkit.cli.model_options.load_any_inferencer", lambda *_, **__: open_model)
    assert main(["eval", str(home / "1.json"), "--model", "dq-detr-open", "--json"]) == 0
    start = json.loads(capsys.readouterr().out)["bbox/AP50/kip"]
    assert weeks[0][0].scores["bbox/AP50/kip"].baseline == pytest.approx(start, abs=0.5)


def test_a_class_that_gets_worse_keeps_the_base_models_predictions(weeks, home, monkeypatch, capsys):
    """The val labels are right, and the new training labels call each wug a kip."""
    monkeypatch.setenv("MMGROUND_CACHE", str(home / "cache"))
    wrong = {
        f"{n}.png": [("kip", box) for name, box in scene(home / f"{n}.png", n, list(COLOURS)) if name == "wug"]
        for n in range(4)
    }
    right = {f"{n}.png": scene(home / f"{n}.png", n, list(COLOURS)) for n in range(4, 8)}
    data = [str(write(home / name, ["kip"], marks)) for name, marks in (("wrong.json", wrong), ("right.json", right))]
    assert main(["finetune", data[0], "--val", data[1], "--model", str(home / "one"), "--out", str(home / "same")]) == 0
    assert "keeps the base model's predictions" in capsys.readouterr().out
    assert "keeps the base model's predictions" in (home / "same/README.md").read_text()
    weights, manifests = (
        [(home / each / name).read_bytes() for each in ("one", "same")]
        for name in ("weights.safetensors", "model.json")
    )
    assert weights[0][-(10**6) :] == weights[1][-(10**6) :]
    assert json.loads(manifests[0])["class_thresholds"] == json.loads(manifests[1])["class_thresholds"]


@pytest.mark.slow
def test_a_tuned_model_exports(weeks, home):
    _, tuned, truth = weeks
    assert main(["export", "--model", str(home / "two"), "--out", str(home / "onnx")]) == 0
    exported = ExportedInferencer(home / "onnx")
    assert_finds(found(exported, home / "new.png"), truth)
    assert (exported.class_thresholds, exported.nms_thresholds) == (tuned.class_thresholds, tuned.nms_thresholds)
    assert [item["label"] for item in found(exported, home / "new.png", classes=["Zorb"])] == ["Zorb"]
    plain, curly = (found(exported, home / "new.png", texts=f"a boy{mark}s ball", threshold=0) for mark in "'\u2019")
    assert numbers(plain).expected == numbers(curly)
    shutil.rmtree(home / "onnx")


def test_one_marked_box_finds_the_others_and_saves_as_a_folder(tmp_path, open_model, monkeypatch):
    names = ["kip"] * 4
    marked, other = (scene(tmp_path / f"{n}.png", n, names) for n in range(2))
    data = write(tmp_path / "like.json", ["kip"], {"0.png": marked[:1]})
    for number, truth in enumerate((marked, other)):
        best = found(open_model, tmp_path / f"{number}.png", examples=data)[:4]
        assert_finds(best, truth)
    assert open_model.classes is None and open_model.model.neck.heads is None

    monkeypatch.chdir(tmp_path)
    assert main(["label", "1.png", "--like", "like.json", "--out", "l.json", "--save-model", "saved"]) == 0
    scores = [item["score"] for item in json.loads((tmp_path / "l.json").read_text())["annotations"]]
    assert scores[:4] == pytest.approx([item["score"] for item in best], abs=1e-3)
    assert numbers(found(GroundingInferencer("saved"), "1.png")[:4]).expected == numbers(best)


def test_a_model_with_the_released_adapter_learns_a_class_and_keeps_its_own(released_folder, tmp_path):
    start = GroundingInferencer(released_folder("tuned-open"), device="cpu")
    image = tmp_path / "0.png"
    truth = [pair for pair in scene(image, 0, list(COLOURS)) if pair[0] == "wug"]
    taught = start.like(write(tmp_path / "like.json", ["wug"], {"0.png": truth}))
    assert_finds(found(taught, image)[:1], truth)
    before, after = (found(each, image, classes=["zorb"], threshold=0) for each in (start, taught))
    assert numbers(before).expected == numbers(after)


def test_what_cannot_be_learned_from_gets_one_message(tmp_path, model_folder):
    truth = scene(tmp_path / "0.png", 0, ["kip"])
    with pytest.raises(GroundingError, match="there is no box"):
        GroundingInferencer(examples=write(tmp_path / "none.json", ["kip"], {"0.png": []}))
    with pytest.raises(GroundingError, match="cannot learn from examples"):
        GroundingInferencer(model_folder, examples=write(tmp_path / "like.json", ["kip"], {"0.png": truth}))


def test_validation_takes_tiles_where_they_find_more_and_none_where_time_is_short(tmp_path):
    """The row has more discs than the whole image has patches across, though by their size they need no tiles."""

    def row(name, top):
        image, marks = Image.new("RGB", (1000, 64), "white"), []
        for left in range(10 + top, 960, 36):
            marks.append(("kip", box := [left, top, left + 32, top + 32]))
            ImageDraw.Draw(image).ellipse(box, "red")
        image.save(tmp_path / name)
        return marks

    data = write(tmp_path / "data.json", ["kip"], {f"{top}.png": row(f"{top}.png", top) for top in (4, 20)})
    assert tiles_to_try(read_splits([data]), 15) == [0, 640, 320] and tiles_to_try(read_splits([data]), 0.1) == [0]
    outcome = finetune(data, tmp_path / "model", minutes=0.25)
    assert "with no tiles" in outcome.method and outcome.scores["bbox/AP50"].score > 90
    truth = row("new.png", 12)
    (result,) = GroundingInferencer(tmp_path / "model", device="cpu")(tmp_path / "new.png")["predictions"]
    assert result["tile"] == 640
    assert_finds(result["predictions"], truth)


def test_small_boxes_are_learned_in_tiles_which_the_folder_remembers(tmp_path):
    def strip(name, seed):
        rng, image = np.random.default_rng(seed), Image.new("RGB", (1100, 200), "white")
        corners = [(136 * place + int(rng.integers(90)), int(rng.integers(160))) for place in range(8)]
        marks = [(("kip", "zorb")[place % 2], [x, y, x + 32, y + 32]) for place, (x, y) in enumerate(corners)]
        for kind, box in marks:
            ImageDraw.Draw(image).ellipse(box, COLOURS[kind])
        image.save(tmp_path / name)
        return marks

    data = write(tmp_path / "data.json", ["kip", "zorb"], {f"{n}.png": strip(f"{n}.png", n) for n in range(2)})
    outcome = finetune(data, tmp_path / "model")
    assert "tiles of 640 pixels" in outcome.method and outcome.scores["bbox/AP50"].score > 90
    manifest = json.loads((tmp_path / "model/model.json").read_text())
    assert manifest["tile"] == 640 and manifest["nms_thresholds"] == {"kip": 0.4, "zorb": 0.4}
    truth, tuned = strip("new.png", 9), GroundingInferencer(tmp_path / "model", device="cpu")
    (result,) = tuned(tmp_path / "new.png")["predictions"]
    assert result["tile"] == 640
    assert_finds(result["predictions"], truth)
    with pytest.raises(GroundingError, match="takes one prompt"):
        finetune(data, tmp_path / "other", prompts={"kip": "disc|ball"}, model="resc-tiny")
