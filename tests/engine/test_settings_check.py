"""Weights under another config than the one that they were trained with."""

import warnings

import pytest

from mmground import GroundingError, GroundingInferencer, config_path
from mmground.errors import GroundingWarning


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "other.py").write_text(f"_base_ = {str(config_path('dq-detr_shapes'))!r}\n{text}\n")
        return tmp_path / "other.py"

    return write


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("bbox_head=dict(temperature=0.5)", "temperature was .* and is 0.5"),
        ("bbox_head=dict(mask_attention=False)", "mask_attention was True and is False"),
        ("data_preprocessor=dict(mean=[0, 0, 0])", "mean was"),
    ],
)
def test_a_config_of_another_model_is_refused(change, cause, config, model_folder):
    path = config(f"model = dict({change})")
    with pytest.raises(GroundingError, match=cause):
        GroundingInferencer(path, model_folder)
    with pytest.warns(GroundingWarning, match=cause):
        GroundingInferencer(path, model_folder, cfg_options={"allow_other_settings": True})


def test_a_change_that_is_asked_for_is_made(model_folder):
    with pytest.warns(GroundingWarning, match="num_queries was 8 and is 3"):
        inferencer = GroundingInferencer(model_folder, cfg_options={"model.bbox_head.num_queries": 3})
    assert inferencer.model.bbox_head.num_queries == 3


def test_a_spelt_out_default_and_a_setting_of_training_are_no_change(config, model_folder):
    path = config("model = dict(type='mmdet.DQDETR', bbox_head=dict(mask_attention=True, dropout=0.3))")
    with warnings.catch_warnings():
        warnings.simplefilter("error", GroundingWarning)
        assert GroundingInferencer(path, model_folder).model.bbox_head.mask_attention
