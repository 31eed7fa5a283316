"""Splits that are stratified, keep a video together, and last."""

import random
from collections import Counter

import pytest

from mmground.errors import GroundingError
from mmground.toolkit.labeling.image_groups import image_groups
from mmground.toolkit.labeling.stratification import stratified_split


def photographs(count, seed):
    """Every image shows a cat, a third a dog, and five a lynx."""
    rng = random.Random(seed)
    rare = rng.sample(range(40), 5)
    return {f"p/{n}.jpg": {"cat", *["dog"] * (rng.random() < 1 / 3), *["lynx"] * (n in rare)} for n in range(count)}


@pytest.mark.parametrize("seed", range(20))
def test_each_class_has_its_share_of_each_split(seed):
    shown = photographs(50, seed)
    sides = stratified_split(shown, {"val": 0.2, "test": 0.2}, seed)
    assert Counter(sides.values()) == {"train": 30, "val": 10, "test": 10}
    for name in ("dog", "lynx"):
        own = Counter(side for path, side in sides.items() if name in shown[path])
        assert all(abs(own[side] - 0.2 * own.total()) <= 1 <= own[side] for side in ("val", "test"))
    assert stratified_split(dict(reversed(shown.items())), {"val": 0.2, "test": 0.2}, seed) == sides


def test_images_keep_their_sides_as_the_data_grows():
    moved = 0
    for seed in range(20):
        first, later = (stratified_split(photographs(n, seed), {"val": 0.2}, seed, exact=False) for n in (100, 300))
        moved += sum(later[path] != side for path, side in first.items())
        assert {side for path, side in later.items() if "lynx" in photographs(40, seed).get(path, ())} == {
            "train",
            "val",
        }
        pinned = stratified_split(photographs(300, seed), {"val": 0.2}, seed + 1, first)
        assert pinned.items() >= first.items() and Counter(pinned.values())["val"] == 60
    assert moved <= 4  # of 2,000


@pytest.mark.parametrize(
    "name",
    [
        "frames/clip{video}_mp4_{frame:06}.jpg",
        "train/clip{video}_mp4-{frame}_jpg.rf.0a1b{frame}.jpg",
        "upload/0a1b2c{frame:02}-clip{video}_MOV_{frame:06}.jpg",
        "frames/phone{video}_3gp_{frame:06}.jpg",
        "frames/stack{video}_tif_{frame:06}.jpg",
        "task{video}/frame_{frame:06}.PNG",
        "cam{video}-frame{frame}.jpg",
        "MOT-{video}/img1/{frame:06}.jpg",
    ],
)
def test_the_frames_of_a_video_stay_on_one_side(name):
    videos = {name.format(video=video, frame=frame): video for video in range(5) for frame in range(0, 60, 10)}
    sides = stratified_split(dict.fromkeys(videos, ()), {"val": 0.2})
    assert len({(videos[path], side) for path, side in sides.items()}) == 5 and Counter(sides.values())["val"] == 6


def test_a_lone_video_is_cut_into_stretches_and_numbered_photographs_are_no_video():
    sides = stratified_split({f"clip_mp4_{n:06}.jpg": () for n in range(50)}, {"val": 0.2})
    held = [n for n, side in enumerate(sides.values()) if side == "val"]
    assert held == list(range(held[0], held[0] + 10))
    names = [f"{folder}/{stem}{n}.jpg" for folder in "ab" for stem in ("IMG_", "00000", "airframe_") for n in range(3)]
    assert len(set(image_groups(names).values())) == len(names)


def test_one_image_cannot_be_divided():
    with pytest.raises(GroundingError, match="too few"):
        stratified_split({"a.jpg": ()}, {"val": 0.2})
