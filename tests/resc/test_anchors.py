import json

import numpy as np
import pytest

from mmground.toolkit.cli import main
from resc.anchors import fit_anchors


def test_planted_sizes_are_found():
    planted = np.array([(300, 250), (60, 200), (150, 40), (20, 20)])
    sizes = planted.repeat(200, 0) * np.random.default_rng(0).uniform(0.9, 1.1, (800, 2))
    np.testing.assert_allclose(fit_anchors(sizes, 4), planted, rtol=0.02)


@pytest.mark.parametrize(("flags", "anchor"), [([], [104, 52]), (["--squeeze"], [104, 104])])
def test_the_command_fits_hulls_in_the_frame_of_the_input(flags, anchor, tmp_path, capsys):
    phrase = {"text": "dogs", "boxes": [[0, 0, 50, 50], [150, 50, 200, 100]]}
    record = {"image": "a.jpg", "width": 800, "height": 400, "text": "two dogs", "phrases": [phrase]}
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    assert main(["anchors", str(tmp_path / "data.jsonl"), "--count", "1", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["anchors"] == [anchor]
    assert main(["anchors", str(tmp_path / "data.jsonl"), *flags]) == 2
    assert "cannot fit 9 anchors" in capsys.readouterr().err
