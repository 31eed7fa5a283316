import json
import os
import runpy

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from transformers import AutoModel

from mmground.errors import GroundingError
from mmground.models.weights import load_weights
from mmground.toolkit.cli import main
from resc.convert import convert_state, darknet_layers


@pytest.fixture(scope="module")
def bert():
    """BERT under the names that `pytorch_pretrained_bert` gave it."""
    state = AutoModel.from_pretrained("google-bert/bert-base-uncased").state_dict()
    return {
        "textmodel." + key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): v
        for key, v in state.items()
    }


@pytest.fixture
def blank_state(real_data, bert):
    keys = json.loads((real_data / "resc_parity/base.json").read_text())["keys"]
    return {**bert, **{key: torch.zeros(()).expand(shape) for key, shape in keys.items()}}


def test_darknet_indices():
    layers = darknet_layers()
    names = ["backbone.conv_res_block5.res3.conv2", "neck.detect2.conv4", "neck.detect3.conv4"]
    assert [layers[name] for name in names] == [73, 90, 102]


@pytest.mark.parametrize("size", ["base", pytest.param("large", marks=pytest.mark.slow)])
def test_a_converted_checkpoint_gives_the_authors_output(size, real_data, bert, make_sample, tmp_path, capsys):
    folder = real_data / "resc_parity"
    recipe, facts = runpy.run_path(str(folder / "recipe.py")), json.loads((folder / f"{size}.json").read_text())
    state = {key: torch.as_tensor(recipe["weight"](key, shape, facts["seed"])) for key, shape in facts["keys"].items()}
    checkpoint = {
        "epoch": 9,
        "best_loss": np.float64(0.7),
        "state_dict": {f"module.{k}": v for k, v in (state | bert).items()},
    }
    torch.save(checkpoint, tmp_path / "best.pth.tar", _use_new_zipfile_serialization=False)

    assert (
        main(["convert", "resc", str(tmp_path / "best.pth.tar"), "--dataset", "unc", "--out", str(tmp_path / "out")])
        == 0
    )
    assert "for refcoco" in capsys.readouterr().out
    model = MODELS.build(Config.fromfile(tmp_path / "out/config.py").model).eval()
    load_weights(model, tmp_path / "out/weights.pth")
    for large_file in ("best.pth.tar", "out/weights.pth"):
        (tmp_path / large_file).unlink()
    pixels = torch.from_numpy(recipe["images"](2, facts["side"], facts["seed"]))
    with torch.no_grad():
        head_map, attention = model(pixels, [make_sample(t, side=facts["side"]) for t in facts["texts"]], mode="tensor")
    expected = np.load(folder / f"{size}.npz")
    np.testing.assert_allclose(head_map, expected["head_output"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(attention, expected["attention"][..., : attention.shape[-1]], atol=1e-4, rtol=0)


def test_wrong_keys_are_refused_by_name(blank_state):
    del blank_state["film.modulesdict.film2.conv1.bias"], blank_state["textmodel.encoder.layer.3.output.dense.bias"]
    blank_state["visumodel.module_list.105.extra"] = blank_state["global_out.stray"] = torch.zeros(1)
    blank_state["fcn_out.1.weight"] = torch.zeros(256, 45, 1, 1)
    with pytest.raises(GroundingError) as refusal:
        convert_state(blank_state, "refcoco", "x.pth")
    assert str(refusal.value) == (
        "x.pth: the keys do not fit ReSC-Base. "
        "2 missing: textmodel.encoder.layer.3.output.dense.bias, film.modulesdict.film2.conv1.bias; "
        "2 unknown: visumodel.module_list.105.extra, global_out.stray; "
        "1 misshapen: fcn_out.1.weight is (256, 45, 1, 1), not (45, 256, 1, 1)"
    )


def test_every_key_is_used_or_known_and_the_dataset_gives_the_anchors(blank_state):
    conversion = convert_state(blank_state, "flickr30k")
    assert len(conversion.state) + len(conversion.unused) == len(blank_state)
    unused_layers = {int(key.split(".")[2]) for key in conversion.unused if key.startswith("visumodel")}
    assert unused_layers == {80, 81, 92, 93, 103, 104, 105}
    assert conversion.config.model.bbox_head.boxes.anchors[0] == (352, 294)


def test_a_file_that_would_run_code_is_refused(tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Trap()}, tmp_path / "trap.pth")
    assert (
        main(["convert", "resc", str(tmp_path / "trap.pth"), "--dataset", "unc", "--out", str(tmp_path / "out")]) == 2
    )
    assert "could run code" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["trap.pth"]


def test_the_data_set_is_asked_for(tmp_path, capsys):
    assert main(["convert", "resc", str(tmp_path / "theirs.pth"), "--out", str(tmp_path / "out")]) == 2
    assert "give --dataset" in capsys.readouterr().err
