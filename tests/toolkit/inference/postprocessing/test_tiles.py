import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mmground.errors import GroundingError
from mmground.formats.predictions import Predictions
from mmground.toolkit.cli import main
from mmground.toolkit.finetune.model_selection import strictest_nms
from mmground.toolkit.inference.postprocessing.merging import with_nms
from mmground.toolkit.inference.postprocessing.tile_merger import auto_side, grid, side_for, sides_to_try, windows
from support.colours import scene

RED, BLUE = (250, 20, 20), (20, 20, 250)


def boxes(results):
    return sorted(tuple(item["box"]) for item in results["predictions"][0]["predictions"])


@pytest.mark.parametrize("seed", range(5))
def test_things_of_every_size_are_found_once_and_whole(finder, seed):
    rng, wanted = np.random.default_rng(seed), []
    for side in (260, 120, 60, 40, 28, 20, *[8] * 30):
        x, y = rng.integers(0, (900 - side, 600 - side)).tolist()
        if all(x > b[2] or b[0] > x + side or y > b[3] or b[1] > y + side for b in wanted):
            wanted.append((x, y, x + side, y + side))
    rgb = scene((900, 600), *((box, RED) for box in wanted))
    assert len(boxes(finder(rgb, classes=["red"]))) <= 4
    assert boxes(finder(rgb, classes=["red"], tile=100)) == boxes(finder(rgb, "red", tile="auto")) == sorted(wanted)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_and_overlap(seed):
    width, height, side = np.random.default_rng(seed).integers((1, 1, 64), (3000, 3000, 900)).tolist()
    covered = np.zeros((height, width), bool)
    for left, top, right, bottom in grid(width, height, side):
        assert (right - left, bottom - top) == (min(side, width), min(side, height))
        covered[
            top : bottom - (bottom < height) * (side // 5 - 1), left : right - (right < width) * (side // 5 - 1)
        ] = 1
    assert covered.all()


def test_auto_leaves_a_small_image_alone_and_bounds_a_huge_one():
    assert (auto_side(640, 480, 768), auto_side(1920, 1080, 768)) == (0, 768)
    assert len(grid(12000, 10000, auto_side(12000, 10000, 768))) <= 64
    with pytest.raises(GroundingError, match="past the limit of 1,000"):
        windows(12000, 10000, 64)


def test_memory_does_not_grow_with_the_tiles(finder, tmp_path):
    Image.fromarray(rgb := scene((2000, 2000))).save(tmp_path / "large.png")
    finder.forward = lambda queries, real=finder.forward: real([q for q in queries if len(q.photo.rgb) < 999] or small)
    small = list(finder._requests(scene((9, 9)), "red", None, None, None, "rgb"))
    tracemalloc.start()
    finder([tmp_path / "large.png"] * 4, "red", tile=400)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4.5 * rgb.nbytes  # the tiles of one image alone hold 1.96 times its pixels


def test_a_model_that_chooses_one_thing_keeps_one(finder):
    finder.chooses_one = True
    rgb = scene((900, 600), ((10, 10, 18, 18), (200, 20, 20)), ((700, 500, 708, 508), RED))
    assert boxes(finder(rgb, "the red one", tile=100)) == [(700, 500, 708, 508)]


def test_a_models_own_tile_serves_classes_and_can_be_turned_off(finder):
    finder.tile, rgb = 100, scene((400, 300), ((10, 10, 18, 18), RED))
    assert finder(rgb, classes=["red"])["predictions"][0]["tile"] == 100 and boxes(finder(rgb, classes=["red"]))
    assert not boxes(finder(rgb, "red")) and not boxes(finder(rgb, classes=["red"], tile=0))


@pytest.mark.parametrize("tile", ["10", "big", "-5", "1.5", ""])
def test_a_bad_tile_is_refused_before_the_model_is_loaded(tile, capsys, photo):
    assert main(["infer", str(photo), "a", f"--tile={tile}", "--model", "absent"]) == 2
    assert "a tile is auto" in capsys.readouterr().err


def test_the_commands_take_tiles_and_count(finder, tmp_path, capsys):
    Image.fromarray(scene((400, 300), ((10, 10, 18, 18), RED), ((95, 70, 105, 80), RED))).save("a.png")
    assert main(["infer", "a.png", "--classes", "red", "blue"]) == 0
    assert "Nothing was found:" in (said := capsys.readouterr().out) and "--tile auto for small things" in said
    for command in (["infer"], ["label", "--out", "a.json"]):
        assert main([*command, "a.png", "--classes", "red", "blue", "--tile", "auto"]) == 0
        assert capsys.readouterr().out.endswith("Counts:\n  red: 2 boxes\n  blue: none; the best score is 0\n")
    found = json.loads((tmp_path / "a.json").read_text())["annotations"]
    assert sorted(item["bbox"] for item in found) == [[10, 10, 8, 8], [95, 70, 10, 10]]


def test_nothing_found_gives_the_best_score_and_a_threshold_that_finds_it(finder, capsys):
    Image.fromarray(scene((90, 60), ((10, 10, 40, 40), (102, 20, 20)))).save("a.png")
    for command in (["infer", "a.png", "red"], ["label", "a.png", "--out", "a.json", "--classes", "red"]):
        assert main(command) == 0
        assert "  red: none; the best score is 0.4\nTry --threshold 0.3, " in capsys.readouterr().out


def test_a_class_with_several_prompts_gets_each_thing_once(finder):
    rgb = scene((90, 60), ((0, 0, 20, 20), RED), ((30, 0, 50, 20), BLUE), ((60, 0, 80, 20), (240, 20, 200)))
    (result,) = finder(rgb, classes=["thing=red | blue", "sky=blue"])["predictions"]
    found = [(item["label"], item["box"][0], round(255 * item["score"])) for item in result["predictions"]]
    assert sorted(found) == [
        ("sky", 30, 250),
        ("sky", 60, 200),
        ("thing", 0, 250),
        ("thing", 30, 250),
        ("thing", 60, 240),
    ]
    assert result["classes"] == ["thing", "sky"] and result["text"] == "thing. sky"


def test_real_models_take_tiles_and_prompts(inferencer, noise):
    options = {"classes": ["shape=circle|square"], "tile": 64, "return_datasamples": True}
    found = inferencer(noise(0, 70, 110), **options)["predictions"][0].pred_instances
    assert set(found.label_names) == {"shape"} and not found.labels.any() and (found.scores.diff() <= 0).all()
    assert (found.bboxes >= 0).all() and (found.bboxes[:, 2:] <= found.bboxes.new_tensor([110, 70])).all()
    result = inferencer(noise(0, 70, 110), "a circle and a square", ["a square"], tile=64)["predictions"][0]
    assert result["tile"] == 64 and result["phrases"][0]["boxes"]


def test_tiles_are_chosen_for_small_boxes_alone():
    assert side_for([]) == side_for([(60, 640, 480)] * 3 + [(5, 640, 480)]) == side_for([(200, 4000, 3000)]) == 0
    assert side_for([(40, 1920, 1080)] * 3 + [(900, 1920, 1080)]) == 800
    assert len(grid(4000, 3000, side_for([(4, 4000, 3000)]))) <= 24


def test_validation_chooses_among_none_and_ever_smaller_tiles():
    assert sides_to_try([(40, 1920, 1080)]) == [800, 0, 384]
    assert sides_to_try([(50, 1200, 800)]) == [0, 512] and side_for([(50, 1200, 800)]) == 0
    assert sides_to_try([(100, 640, 480)]) == sides_to_try([]) == [0]


def test_a_tuned_class_gets_one_box_an_object(finder):
    """Each patch is also found shifted by half of its side, which is an IoU of a third."""

    def twice(requests, real=finder.forward):
        (result,) = real(requests[:1])
        found = result.predictions
        shifted = replace(found, boxes=np.add(found.boxes, [10, 0, 10, 0]), scores=0.9 * found.scores)
        doubled = replace(result, predictions=found.joined(shifted, best_first=True))
        return [doubled, *(twice(requests[1:]) if requests[1:] else ())]

    finder.forward, rgb = twice, scene((300, 100), ((20, 20, 40, 40), RED), ((20, 60, 40, 80), BLUE))
    finder.classes, finder.class_thresholds = {"plane": "red"}, {"plane": 0.5}

    def counts(**options):
        found = finder(rgb, classes=["Plane", "blue"], **options)["predictions"][0]["predictions"]
        return [sum(item["label"] == name for item in found) for name in ("Plane", "blue")]

    assert counts() == [2, 2] and counts(tile=100) == [1, 2]
    assert boxes(finder(rgb, "the plane", tile=100)) == [(20, 20, 40, 40)]
    finder.tile = 100  # a folder that has tiles and no NMS thresholds answers as it did when it was scored
    assert counts() == [2, 2]
    finder.nms_thresholds = {"plane": 0.4}
    assert counts() == counts(tile=0) == [1, 2] and counts(threshold=0) == [2, 2]
    finder.nms_thresholds = {"plane": 0.55}
    assert counts() == [2, 2] and counts(tile=128) == [1, 2]


def test_a_part_of_an_object_is_its_duplicate_and_a_neighbour_is_none():
    found = np.array([[0, 0, 80, 30], [5, 5, 20, 25], [70, 0, 150, 30]], float)
    kept = with_nms(Predictions(0, found, np.array([0.9, 0.8, 0.7]), [[(0, 3)]] * 3), lambda _: 0.4)
    assert kept.scores == pytest.approx([0.9, 0.7, 0.008]) and (kept.boxes == found[[0, 2, 1]]).all()
    assert strictest_nms({0.4: 80, 0.7: 89.8, 1: 90}) == 0.7
