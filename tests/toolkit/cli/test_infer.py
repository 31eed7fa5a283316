import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from mmground.formats.predictions import Predictions
from mmground.toolkit.cli import main
from mmground.toolkit.cli.summary import summarise
from mmground.toolkit.inference.requests import Photo, class_request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.inference.thresholds import Thresholds
from mmground.utils import images
from mmground.visualization.panels import PALETTE

TEXT = "the <b>red</b> circle and the  $blue$ circle"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_json_is_alone_on_standard_output_and_eval_reads_it(model_arguments, photo, tmp_path, capsys):
    assert main(["infer", str(photo), TEXT, *model_arguments["dq-detr"], "--json"]) == 0
    printed = capsys.readouterr().out
    result = json.loads(printed)
    assert result["text"] == TEXT and len(result["predictions"]) > 1
    assert list(tmp_path.iterdir()) == [photo]

    best = result["predictions"][0]
    record = {"image": photo.name, "text": TEXT, "phrases": [{"spans": best["spans"], "boxes": [best["box"]]}]}
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    (tmp_path / "pred.jsonl").write_text(printed)
    assert main(["eval", "data.jsonl", "pred.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["CMAP50"] == pytest.approx(100)


def test_json_uses_the_models_threshold(model_arguments, photo, capsys):
    def scores(*options):
        assert main(["infer", str(photo), TEXT, *model_arguments["dq-detr"], "--json", *options]) == 0
        return [item["score"] for item in json.loads(capsys.readouterr().out)["predictions"]]

    every = scores("--threshold", "0", "--cfg-options", "score_threshold=1.0")
    assert len(every) > 2 and scores("--cfg-options", f"score_threshold={every[1]}") == every[:2]


def test_a_class_without_a_box_is_named():
    request = class_request(Photo("a.jpg"), {name: name for name in ("dog", "cat", "cup")})
    cat = Predictions(0, np.array([[1, 2, 3, 4]]), np.array([0.9]), [request.phrases[1]])
    _, *lines = summarise(Result(request, cat, {}, Thresholds(0.35)))
    assert lines == ["  0.90  [   1,    2,    3,    4]  cat", "  no box reaches 0.35 for: dog, cup"]


def test_given_phrases_and_rounds(model_arguments, photo, tmp_path, capsys):
    phrases = ["--phrase", "circle", "--occurrence", "2", "--phrase", "<b>red</b>"]
    assert main(["infer", str(photo), TEXT, *phrases, "--rounds", *model_arguments["resc"]]) == 0
    title, first, second, *written = capsys.readouterr().out.partition("Counts:")[0].splitlines()
    assert title.endswith(TEXT) and first.endswith("]  circle") and second.endswith("]  <b>red</b>")
    assert sorted(written) == sorted(f"Wrote outputs/{path.name}" for path in (tmp_path / "outputs").glob("*.jpg"))
    assert len(written) == 2 and written[1].endswith(".rounds.jpg")

    assert main(["infer", str(photo), TEXT, *phrases, "--json", *model_arguments["resc"]]) == 0
    assert [given["spans"] for given in json.loads(capsys.readouterr().out)["phrases"]] == [[[38, 44]], [[4, 14]]]


def test_a_folder_with_several_texts(model_arguments, photo, tmp_path, capsys):
    Image.new("L", (30, 20)).save(tmp_path / "GREY.JPG")
    (tmp_path / "notes.txt").write_text("no image")
    assert main(["infer", ".", "a circle", "a square", "--json", "--out-dir", "p", *model_arguments["resc"]]) == 0
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    pairs = [(image, text) for image in ("GREY.JPG", "photo.png") for text in ("a circle", "a square")]
    assert [(result["image"], result["text"]) for result in results] == pairs
    assert len(list((tmp_path / "p").glob("*.jpg"))) == 4


def test_an_empty_answer_says_so_and_escapes_stay_text(model_arguments, photo, capsys):
    assert main(["infer", str(photo), "a \x1b[2J circle", "--threshold", "1", *model_arguments["resc"]]) == 0
    printed = capsys.readouterr().out
    assert "no box reaches the threshold of 1" in printed and "a \\x1b[2J circle" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["photo.png", "  "], "the text is blank"),
        (["photo.png", "circle " * 600], "602 tokens, past the limit"),
        (["notes.png", "a circle"], "notes.png: not an image"),
        (["none.png", "a circle"], "none.png: the image does not exist"),
        (["large.png", "a circle"], "large.png: 200x200 is past the limit"),
        (["photo.png", "a circle", "--weights", "none.pth"], "none.pth: the weights file does not exist"),
        (["photo.png", "a circle", "--weights", "notes.png"], "notes.png: cannot read the weights"),
        (["photo.png", "a circle", "--model", "resc_shapes"], "do not fit"),
        (["photo.png", "a circle", "--model", "dq-detr-tyni"], "Did you mean dq-detr-tiny"),
        (["photo.png", "a circle", "--model", "broken.py"], "broken.py: cannot read the config"),
        (["photo.png", "a circle", "--cfg-options", "model.colour=1"], "cannot build the model"),
        (["photo.png", "a circle", "--device", "gpu"], "cannot use the device"),
        (["photo.png", "a circle", "--phrase", "a square"], "not in the caption"),
        (["photo.png", "a circle", "--threshold", "nan"], "from 0 to 1"),
        (["photo.png", "a circle", "--rounds"], "no rounds"),
        (["photo.png", "a circle", "--out-dir", "notes.png"], "is a file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_with_2_and_one_message(
    arguments, cause, model_arguments, photo, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    Image.new("RGB", (200, 200)).save("large.png")
    (tmp_path / "notes.png").write_text("notes")
    (tmp_path / "broken.py").write_text("model = dict(")
    assert main(["infer", *model_arguments["dq-detr"], *arguments]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and len(printed.err.splitlines()) == 1 and cause in printed.err
    assert not (tmp_path / "outputs").exists()


def test_help_mistakes_and_browse_need_no_torch(scenes_file):
    program = """
import contextlib, sys
from mmground.formats.predictions import Predictions
from mmground.toolkit.cli import main
from mmground.toolkit.cli.summary import summarise
from mmground.toolkit.inference.requests import Photo, class_request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.inference.thresholds import Thresholds
for command in ("--help", "infer --help", "predict --help", "browse --help", "demo --help"):
    with contextlib.suppress(SystemExit):
        main(command.split())
statuses = [main(["infer", "none.png", "a dog"]), main(["browse", sys.argv[1], "--out-dir", "p", "--limit", "1"])]
print(statuses, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program, scenes_file], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[2, 0] False"


@pytest.fixture
def wide(tmp_path):
    """A black 512x256 image, stored on its side, with one box."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (256, 512)).save(tmp_path / "wide.jpg", exif=exif)
    phrases = [{"text": "the square", "boxes": [[128, 64, 256, 192]]}]
    (tmp_path / "wide.jsonl").write_text(
        json.dumps({"id": "../a", "image": "wide.jpg", "text": "see the square", "phrases": phrases})
    )
    return ["browse", "wide.jsonl", "--out-dir", "pictures"]


def box_edges(folder, row):
    """The first and last column of the first phrase's colour in a row of the folder's only picture."""
    (path,) = folder.glob("*.jpg")
    columns = np.flatnonzero(np.abs(images.read_rgb(path)[row].astype(int) - PALETTE[0]).max(1) < 40)
    return columns[0], columns[-1]


def test_browse_draws_in_the_upright_frame(wide, tmp_path):
    assert main(wide) == 0
    assert box_edges(tmp_path / "pictures", 128) == pytest.approx((128, 256), abs=2)


@pytest.mark.parametrize(
    ("loader", "steps", "row", "edges"),
    [
        ("train", ["LoadAnnotations", {"type": "RandomFlip", "prob": 1.0}], 128, (256, 384)),
        ("test", [{"type": "Letterbox", "size": 1024}, "LoadAnnotations"], 600, (256, 512)),
    ],
)
def test_browse_after_a_pipeline(wide, tmp_path, loader, steps, row, edges):
    steps = ["LoadGroundingImage", *steps, "PackGroundingInputs"]
    pipeline = [{"type": step} if isinstance(step, str) else step for step in steps]
    (tmp_path / "config.py").write_text(f"{loader}_dataloader = dict(dataset=dict(pipeline={pipeline}))")
    assert main([*wide, "--config", "config.py", "--pipeline", loader]) == 0
    assert box_edges(tmp_path / "pictures", row) == pytest.approx(edges, abs=2)


def test_browse_puts_predictions_beside_the_truth(wide, tmp_path, capsys):
    items = [
        {"box": [10, 64, right, 192], "score": score, "spans": [[4, 14]]} for right, score in [(300, 0.9), (400, 0.1)]
    ]
    (tmp_path / "pred.jsonl").write_text(json.dumps({"id": "../a", "predictions": items}))
    assert main([*wide, "--predictions", "pred.jsonl"]) == 0
    assert box_edges(tmp_path / "pictures", 150) == pytest.approx((128, 512 + 12 + 300), abs=2)
    (tmp_path / "pred.jsonl").write_text(json.dumps({"id": "b", "predictions": items}))
    assert main([*wide, "--predictions", "pred.jsonl"]) == 2
    assert "no predictions for sample '../a'" in capsys.readouterr().err
    (tmp_path / "pred.jsonl").write_text(json.dumps({"id": "../a", "image": "tall.jpg", "predictions": items}))
    assert main([*wide, "--predictions", "pred.jsonl"]) == 2
    assert "the predictions are for the image 'tall.jpg'" in capsys.readouterr().err


def test_browse_draws_a_thermal_image_as_its_plain_twin(tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for name, pixels in {"plain": ramp, "heat": 29315 + 6 * ramp.astype(np.uint16)}.items():
        Image.fromarray(pixels).save(f"{name}.tif")
        (tmp_path / "data.jsonl").write_text(json.dumps({"image": f"{name}.tif", "text": "a ramp"}))
        assert main(["browse", "data.jsonl", "--out-dir", name]) == 0
    assert len({path.read_bytes() for path in tmp_path.glob("*/*.jpg")}) == 1


def test_browse_chooses_samples_and_says_how_many(scenes_file, tmp_path, capsys):
    browse = ["browse", str(scenes_file), "--out-dir"]
    assert main([*browse, "first", "--limit", "5"]) == 0
    assert "Drew 5 of 24 samples" in capsys.readouterr().out
    assert len(list((tmp_path / "first").glob("*.jpg"))) == 5  # four of them of one image
    last = json.loads(scenes_file.read_text().splitlines()[-1])["id"]
    assert main([*browse, "one", "--id", str(last)]) == 0
    assert len(list((tmp_path / "one").glob("*.jpg"))) == 1
    assert main([*browse, "none", "--id", "unknown"]) == 2
    assert "no sample has the id 'unknown'" in capsys.readouterr().err


def test_a_text_in_cfg_options_keeps_its_spaces():
    from mmground.toolkit.cli.model_options import parse_cfg_options

    pairs = ["a=a photo of a {}", "b='my data/x'", "c=[1, 2]", "d=None"]
    assert parse_cfg_options(pairs) == {"a": "a photo of a {}", "b": "my data/x", "c": [1, 2], "d": None}
