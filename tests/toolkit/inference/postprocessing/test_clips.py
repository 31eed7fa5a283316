"""Folders of frames, pages and videos, through `infer` and Python."""

import itertools
import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmground.toolkit.cli import main
from mmground.toolkit.inference.frames import by_frame
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.inference.requests import Photo, Request


def patch(left):
    rgb = np.full((60, 90, 3), 20, np.uint8)
    rgb[10:40, left : left + 30] = 250, 20, 20
    return Image.fromarray(rgb)


def folder_of(names):
    Path("frames").mkdir()
    for left, name in enumerate(names):
        patch(left).save(f"frames/{name}.png")
    return "frames"


def answers(capsys, *arguments):
    assert main(["infer", *arguments, "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_every_thins_a_folder_whose_images_stay_photographs(finder, capsys):
    results = answers(capsys, folder_of(f"f{n}" for n in range(12)), "red", "--every", "5", "--out-dir", "seen")
    expected = [(f"f{n}.png", n, n / 25) for n in (0, 5, 10)]
    assert [(Path(each["image"]).name, each["frame"], each["time"]) for each in results] == expected
    assert len(list(Path("seen").glob("*.jpg"))) == 3
    assert [each["frame"] for each in finder([patch(0)] * 7, "red", every=3)["predictions"]] == [0, 3, 6]
    assert finder("frames", "red", every=5)["predictions"] == results


def test_every_leaves_out_no_photograph_that_came_with_a_video(finder, street_video, capsys):
    results = answers(capsys, folder_of("abc"), str(street_video), "red", "--every", "10")
    assert sorted(Path(each["image"]).stem for each in results) == ["a", "b", "c", "street", "street"]


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        (["000001", "000002", "000003", "000007", "000008"], [1, 2, 3, 7, 8]),
        (["cam2_0_v1", "cam2_5_v1", "cam2_10_v1"], [0, 5, 10]),
        (["a", "b", "c"], [0, 1, 2]),
        (["a_7", "b_3", "b_9"], [0, 1, 2]),
        (["1700000000000", "1700000000040"], [0, 1]),
    ],
)
def test_frames_keep_the_numbers_in_their_names(finder, names, numbers):
    results = [result for _, result in finder.frames(folder_of(names), "red", frame_rate=10)]
    assert [(each["frame"], each["time"]) for each in results] == [(n, (n - numbers[0]) / 10) for n in numbers]


def test_an_endless_run_of_paths_is_numbered_as_it_comes(finder):
    paths = itertools.cycle(sorted(Path(folder_of(["4", "6"])).iterdir()))
    frames = by_frame((Request(Photo(path), "red") for path in paths), PostProcessing(every=1), None, True)
    assert [request.metainfo["frame"] for request in itertools.islice(frames, 4)] == [4, 6, 7, 8]


@pytest.mark.parametrize(("suffix", "drawn"), [("tif", [".jpg"] * 3), ("gif", [".mp4"])])
def test_every_page_is_answered(finder, capsys, suffix, drawn):
    patch(0).save(f"pages.{suffix}", save_all=True, append_images=[patch(20), patch(40)])
    results = answers(capsys, f"pages.{suffix}", "red", "--out-dir", "seen")
    assert [(each["frame"], each["predictions"][0]["box"][0]) for each in results] == [(0, 0), (1, 20), (2, 40)]
    assert [path.suffix for path in Path("seen").glob("pages*")] == drawn
    assert finder(".", "red")["predictions"] == results


def test_an_existing_file_is_never_a_text(finder, street_video, capsys):
    shutil.copy(street_video, Path(folder_of(["b"]), "clip.recording"))
    for name in ("a.json", "b notes.txt", "b.png.xmp"):
        Path("frames", name).write_text("{}")
    assert main(["infer", *sorted(map(str, Path("frames").iterdir())), "red", "--every", "10", "--json"]) == 0
    said = capsys.readouterr()
    asked = [(Path(each["image"]).name, each["text"]) for each in map(json.loads, said.out.splitlines())]
    assert asked == [("b.png", "red"), ("clip.recording", "red"), ("clip.recording", "red")]
    assert "3 subfolders and other files are left out" in said.err
    assert main(["infer", "frames/b.png", "frames/a.json"]) == 2 and "say what to find" in capsys.readouterr().err
    assert main(["infer", "frames/a.json", "red"]) == 2 and "a.json: not an image" in capsys.readouterr().err


@pytest.mark.parametrize("room", [0, 2000])
def test_a_full_disk_gives_one_message_and_keeps_the_old_video(finder, street_video, capsys, room):
    assert main(["infer", str(street_video), "red"]) == 0
    before = {path: path.read_bytes() for path in Path("outputs").iterdir()}
    capsys.readouterr()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = main(["infer", str(street_video), "red"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, capsys.readouterr().err) == (
        2,
        "mmground infer: outputs: cannot write the pictures: File too large\n",
    )
    assert {path: path.read_bytes() for path in Path("outputs").iterdir()} == before
