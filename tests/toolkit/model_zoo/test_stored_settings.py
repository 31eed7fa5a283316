"""Earlier releases ignored unknown keys in a model's `train_cfg` and `test_cfg`, and stored them with a run."""

import pytest

from mmground.errors import GroundingError, GroundingWarning
from mmground.toolkit.model_zoo.loading import build_model, load_config


@pytest.mark.filterwarnings("ignore::mmground.errors.GroundingWarning")
def test_such_a_run_still_predicts_but_nothing_new_is_ignored(repo, tmp_path):
    stored = (repo / "tests/released/d40b246/run/config.py").read_text()
    ignored = "train_cfg=dict(assigner=dict(type='None')), test_cfg=dict(split_lists=True, score_thr=0.3),"
    (path := tmp_path / "config.py").write_text(stored.replace("test_cfg=dict(split_lists=True),", ignored))
    with pytest.warns(GroundingWarning, match="train_cfg.assigner"):
        assert build_model(load_config(path)).test_cfg == {"split_lists": True}
    for arguments in ({"for_training": True}, {"cfg_options": {"model.test_cfg.score_thr": 0.3}}):
        with pytest.raises(GroundingError, match="has no setting"):
            build_model(load_config(path, **arguments))
