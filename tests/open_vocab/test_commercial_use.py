"""Classes rest on nothing that was trained on non-commercial photographs: with noise in its place, they are the same.

That is every tensor in dq-detr-open's weights file, and the hypernym table's vector for "person".
"""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage import data

from mmground import GroundingInferencer
from mmground.toolkit.deploy.export.bundle import export_model
from mmground.toolkit.finetune import finetune
from mmground.toolkit.inference.exported import ExportedInferencer
from mmground.utils.catalog import weights_path
from open_vocab import hypernyms

CUP = [170, 15, 242, 290]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the files of noise, and with a COCO file of two photographs."""
    home, generator = tmp_path_factory.mktemp("noise"), torch.Generator().manual_seed(0)
    trained, table = load_file(weights_path("dq-detr-open")), load_file(hypernyms.TABLES["owlvit-b32-1"])
    noise = {key: torch.randn(value.shape, generator=generator).to(value) for key, value in trained.items()}
    save_file(noise, home / "weights.safetensors")
    table["vectors"][0] = torch.randn(table["vectors"].shape[1], generator=generator)
    save_file(table, home / "table.safetensors")
    for number in range(2):
        Image.fromarray(data.coffee()[:, : 600 - 40 * number]).save(home / f"{number}.png")
    labels = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(2)],
        "annotations": [{"id": n, "image_id": n, "category_id": 0, "bbox": CUP} for n in range(2)],
        "categories": [{"id": 0, "name": "zorb"}],
    }
    (home / "data.json").write_text(json.dumps(labels))
    return home


@pytest.fixture(scope="module")
def noisy(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(hypernyms.TABLES, "owlvit-b32-1", home / "table.safetensors")
        return GroundingInferencer("dq-detr-open", home / "weights.safetensors", device="cpu")


def predictions(inferencer, image, **request):
    if isinstance(inferencer, GroundingInferencer):
        inferencer.clear_caches()  # another test's batch would have rounded a cached text differently
    return inferencer(image, threshold=0, **request)["predictions"][0]["predictions"]


def test_a_class_list_is_the_same_but_for_person(open_model, noisy, home):
    def is_same(*classes):
        ours, theirs = (predictions(each, home / "0.png", classes=classes) for each in (open_model, noisy))
        return ours == theirs

    assert is_same("cup", "the left spoon", "two plates with a cup", "utensil", "man")
    assert not is_same("person") and not is_same("People")


@pytest.mark.parametrize("text", ["a cup", "cup . spoon"])
def test_a_text_is_not_the_same_even_where_it_lists_names(open_model, noisy, home, text):
    assert predictions(open_model, home / "0.png", texts=text) != predictions(noisy, home / "0.png", texts=text)


def test_examples_give_the_same(open_model, noisy, home, monkeypatch):
    monkeypatch.setenv("MMGROUND_CACHE", str(home / "cache"))
    ours, theirs = (predictions(each.like(home / "data.json"), home / "0.png") for each in (open_model, noisy))
    assert ours == theirs and ours[0]["score"] > 0.2


def test_a_class_fine_tune_is_the_same_and_its_folder_still_holds_the_sentence_weights(home, monkeypatch):
    monkeypatch.setenv("MMGROUND_CACHE", str(home / "cache"))
    finetune(home / "data.json", home / "ours", tile=0)
    monkeypatch.setitem(hypernyms.TABLES, "owlvit-b32-1", home / "table.safetensors")
    finetune(home / "data.json", home / "theirs", weights=home / "weights.safetensors", tile=0)
    ours, theirs = (load_file(home / name / "weights.safetensors") for name in ("ours", "theirs"))
    heads, trained = ours.pop("neck.heads.weight"), load_file(weights_path("dq-detr-open"))
    assert heads.any() and heads.equal(theirs["neck.heads.weight"])
    assert (home / "ours/model.json").read_text() == (home / "theirs/model.json").read_text()
    assert ours.keys() == trained.keys() and all(ours[key].equal(trained[key]) for key in trained)


@pytest.mark.slow
def test_an_export_of_fixed_classes_has_the_same_bytes(open_model, noisy, home, tmp_path):
    classes = {"cup": "cup", "utensil": "utensil"}
    for name, each in (("ours", open_model), ("theirs", noisy)):
        export_model(each.model, each.cfg, tmp_path / name, classes=classes)
    files = [path.name for path in (tmp_path / "ours").iterdir()]
    assert not [n for n in files if (tmp_path / "ours" / n).read_bytes() != (tmp_path / "theirs" / n).read_bytes()]
    exported, plain = (
        [item["score"] for item in predictions(each, home / "0.png", classes=list(classes))]
        for each in (ExportedInferencer(tmp_path / "ours"), open_model)
    )
    assert "model.onnx" in files and exported == pytest.approx(plain, abs=1e-4)
