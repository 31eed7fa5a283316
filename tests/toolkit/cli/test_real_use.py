"""Folders, files and interruptions as they come in real use: no answer is lost, and none is wrong in silence."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from mmground import GroundingError, GroundingInferencer, config_path
from mmground.toolkit.cli import main
from mmground.utils.images import read_rgb

TEXT = "the red circle"
# 64x48 pixels, red on the left and blue on the right
HEIC = "left-red.heic"


def jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def folder(tmp_path, noise):
    (tmp_path / "photos").mkdir()
    for number in range(20):
        (tmp_path / f"photos/{number:02}.jpg").write_bytes(jpeg(noise(number)))
    return tmp_path / "photos"


@pytest.fixture
def infer(model_arguments):
    return lambda *words, model="dq-detr": main(["infer", *map(str, words), *model_arguments[model]])


@pytest.mark.parametrize("name", ["zz.jpg", "07b.jpg", "0.jpg"])
@pytest.mark.parametrize("size", [0, 300, 900])
def test_a_bad_file_is_named_and_costs_no_other_answer(folder, infer, capsys, name, size):
    (folder / name).write_bytes((folder / "00.jpg").read_bytes()[:size])
    assert infer(folder, TEXT, "--json") == 2
    out, err = capsys.readouterr()
    assert [line["image"][-6:] for line in lines(out)] == [f"{number:02}.jpg" for number in range(20)]
    assert f"1 could not be answered:\n  {folder / name}: " in err


def test_answers_before_an_interruption_are_printed(folder, infer, capsys, monkeypatch):
    forward = GroundingInferencer.forward

    def interrupted(self, batch):
        if batch[0].photo.name.endswith("08.jpg"):
            raise KeyboardInterrupt
        return forward(self, batch)

    monkeypatch.setattr(GroundingInferencer, "forward", interrupted)
    assert infer(folder, TEXT, "--json") == 130
    assert len(lines(capsys.readouterr().out)) == 8


def test_each_model_keeps_its_own_picture(photo, infer, tmp_path):
    for model in ("dq-detr", "resc", "resc"):
        assert infer(photo, TEXT, "--out-dir", tmp_path / "out", model=model) == 0
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 2


def test_predict_skips_and_counts_a_cut_jpeg(folder, model_arguments, capsys):
    (folder / "01.jpg").write_bytes((folder / "01.jpg").read_bytes()[:900])
    sample = {"text": TEXT, "phrases": [{"text": TEXT, "boxes": [[5, 5, 40, 40]]}]}
    data, out = folder / "data.jsonl", folder / "out.jsonl"
    data.write_text("".join(json.dumps({"image": f"0{n}.jpg", **sample}) + "\n" for n in range(3)))
    command = ["predict", str(data), "--out", str(out), *model_arguments["dq-detr"]]
    assert main(command) == 2
    assert main([*command, "--skip-bad-samples"]) == 0
    assert "Skipped 1 sample" in capsys.readouterr().err
    assert [bool(line["predictions"]) for line in lines(out.read_text())] == [True, False, True]
    assert main(["eval", str(data), str(out)]) == 0


def test_frames_in_one_buffer_get_their_own_answers_a_batch_at_a_time(make_inferencer, noise, monkeypatch):
    inferencer, buffer, read, ahead = make_inferencer("dq-detr"), noise(), [], []

    def frames():
        for number in range(12):
            buffer[:] = noise(number)
            read.append(number)
            yield buffer

    expected = inferencer([noise(number) for number in range(12)], TEXT, batch_size=4)["predictions"]
    forward = inferencer.forward
    monkeypatch.setattr(inferencer, "forward", lambda batch: ahead.append(len(read)) or forward(batch))
    assert inferencer(frames(), TEXT, batch_size=4)["predictions"] == expected
    assert ahead == [4, 8, 12]


def test_several_images_as_a_shell_gives_them(folder, infer, capsys):
    assert infer(folder / "00.jpg", folder / "01.jpg", TEXT, "a square", "--json") == 0
    asked = [(line["image"][-6:], line["text"]) for line in lines(capsys.readouterr().out)]
    assert asked == [(name, text) for name in ("00.jpg", "01.jpg") for text in (TEXT, "a square")]
    assert infer(folder / "00.jpg", folder / "absent.jpg", TEXT, "--json") == 2
    assert "absent.jpg: the image does not exist" in capsys.readouterr().err


def test_heic_is_read_and_what_is_left_out_is_said(tmp_path, repo, infer, capsys):
    content = (repo / "tests" / HEIC).read_bytes()
    (tmp_path / "IMG_1.HEIC").write_bytes(content)
    (tmp_path / "holiday").mkdir()
    (tmp_path / "notes.txt").touch()
    assert infer(tmp_path, TEXT, "--json") == 0
    out, err = capsys.readouterr()
    assert [(line["width"], line["height"]) for line in lines(out)] == [(64, 48)]
    assert "left out: holiday/, notes.txt" in err
    np.testing.assert_allclose(read_rgb(tmp_path / "IMG_1.HEIC")[20, [5, 60]], [[255, 0, 0], [0, 0, 255]], atol=8)


@pytest.mark.parametrize(
    ("kind", "bits", "suffix"), [(np.int32, 8, "tif"), *((np.uint16, n, "png") for n in (10, 12, 16))]
)
def test_few_bits_in_wide_pixels_give_the_picture(tmp_path, kind, bits, suffix):
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray((ramp << (bits - 8)).astype(kind)).save(tmp_path / f"wide.{suffix}")
    np.testing.assert_array_equal(read_rgb(tmp_path / f"wide.{suffix}")[..., 0], ramp)


def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_picture(tmp_path, noise):
    content = jpeg(noise())
    np.testing.assert_array_equal(read_rgb(content[:-2], "a.jpg"), read_rgb(content, "a.jpg"))
    with pytest.raises(GroundingError, match=r"a\.jpg: .*truncated"):
        read_rgb(content[:-60], "a.jpg")


def test_running_out_of_memory_names_the_image(photo, infer, capsys, monkeypatch):
    import torch

    monkeypatch.setattr(
        "mmground.engine.inference_cache.Predictor.encode", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert infer(photo, TEXT) == 2
    assert f"{photo}: out of memory" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["dq-detr", "resc"])
def test_mmdets_own_inference_calls_work(model, model_files, make_inferencer, photo):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    config, weights = str(config_path(f"{model}_shapes")), model_files[model][1]
    best = make_inferencer(model)(photo, TEXT)["predictions"][0]["predictions"][0]
    theirs = DetInferencer(config, weights, "cpu", palette="random", show_progress=False)
    result = theirs(str(photo), texts=TEXT, return_vis=True, pred_score_thr=0)
    assert result["predictions"][0]["bboxes"][0] == pytest.approx(best["box"], abs=0.01)
    assert result["visualization"][0].ndim == 3
    detector = init_detector(config, weights, "random", "cpu")
    found = inference_detector(detector, str(photo), text_prompt=TEXT).pred_instances
    assert found.bboxes[0].tolist() == pytest.approx(best["box"], abs=0.01)
    for call in (lambda: inference_detector(detector, str(photo)), lambda: theirs(str(photo))):
        with pytest.raises(GroundingError, match="needs a text"):
            call()


def test_every_shipped_test_pipeline_starts_as_mmdets_inferencer_needs():
    from mmengine.config import Config

    from mmground.utils.catalog import config_names

    for name in [name for name in config_names() if "ablations" not in name and "benchmarks" not in name]:
        dataset = Config.fromfile(config_path(name)).test_dataloader.dataset
        assert dataset.pipeline[0] == {"type": "LoadImageFromFile"}, name
