"""Videos of any rate, whole and cut short. OpenCV checks what PyAV reads and writes."""

import struct
import subprocess
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from mmground.errors import GroundingError
from mmground.pictures.videos import frame_count, frame_rate, frames, is_video, video_writer

CODECS = {".mkv": "mpeg4", ".webm": "vp8", ".avi": "mpeg4", ".mp4": "mpeg4"}


def write_video(path, pictures, rate):
    with video_writer(path, rate) as add:
        for picture in pictures:
            add(picture)


def record(path, ticks):
    """Noise, with a frame at each of these thirtieths of a second."""
    rng = np.random.default_rng(0)
    with av.open(str(path), "w", container_options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as out:
        stream = out.add_stream(CODECS[path.suffix], 30)
        codec = stream.codec_context
        codec.width, codec.height, codec.thread_count = 64, 48, 1
        for tick in ticks:
            frame = av.VideoFrame.from_ndarray(rng.integers(0, 256, (48, 64, 3), np.uint8), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 30)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", CODECS)
def test_a_variable_rate_is_read_whole_and_a_cut_file_is_refused(tmp_path, suffix):
    path = record(tmp_path / f"clip{suffix}", [*range(30), *range(30, 330, 10)])
    assert [frame.number for frame in frames(path, 20)] == [0, 20, 40] and frame_count(path) == 60
    assert [frame.time for frame in frames(path, 20)] == pytest.approx([0, 20 / 30, 130 / 30], abs=0.001)
    assert frame_rate(path) == pytest.approx(59 / 320 * 30, rel=0.01)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(GroundingError, match="cut short"):
        list(frames(path, 20))


@pytest.mark.parametrize("rate", [120000 / 1001, 119.8765, 119.883, 1.0])  # a measured mean is seldom round
def test_any_rate_is_written(tmp_path, rate):
    write_video(path := tmp_path / "out.mp4", [np.full((47, 63, 3), (200, 30, 30), np.uint8)] * 5, rate)
    video = cv2.VideoCapture(str(path))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == pytest.approx((5, rate), abs=0.01)
    assert video.read()[1][20, 20] == pytest.approx([30, 30, 200], abs=8)


def test_a_title_in_another_encoding_does_not_stop_a_video(tmp_path, pictures):
    path = encode(
        tmp_path / "clip.mp4", pictures, prepare=lambda stream: stream.container.metadata.update(title="Cafe")
    )
    before, _, after = path.read_bytes().partition(b"Cafe")
    path.write_bytes(before + "Café".encode("latin-1") + after)
    assert after
    assert_shows(path, pictures)


def test_a_phones_upright_video_is_turned_as_opencv_turns_it(tmp_path, blocks):
    write_video(path := tmp_path / "phone.mp4", [np.array(blocks(0))] * 2, 30)
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 65536, 0, -65536, 0)  # a quarter turn, as phones mark it
    path.write_bytes(data)
    ours, theirs = next(frames(path, 1)).rgb, cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert ours.shape == (90, 60, 3) and np.abs(ours - theirs.astype(int)).mean() < 8


def encode(path, pictures, container=None, codec="libx264", pixels=("rgb24", "yuv444p"), prepare=lambda stream: None):
    with av.open(str(path), "w", format=container) as out:
        stream = out.add_stream(codec, 25, {"crf": "1"} if codec == "libx264" else {})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt, codec.thread_count = *pictures[0].shape[:2], pixels[1], 1
        prepare(stream)
        for picture in pictures:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format=pixels[0])))
        out.mux(stream.encode())
    return path


def assert_shows(path, pictures, within=2):
    read = [frame.rgb for frame in frames(path, 1)]
    assert is_video(path) and frame_count(path) == len(pictures)
    for ours, expected in zip(read, pictures, strict=True):
        assert ours.shape == expected.shape and np.abs(ours - expected.astype(int)).mean() <= within


@pytest.fixture
def pictures(blocks):
    return [np.array(blocks(seed)) for seed in range(3)]


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV writes no display matrix")
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_every_display_matrix_comes_out_upright(tmp_path, pictures, turns, is_mirrored):
    stored = [np.rot90(np.fliplr(picture) if is_mirrored else picture, -turns) for picture in pictures]
    path = encode(tmp_path / "a.mp4", stored, prepare=lambda s: s.set_display_rotation(90 * turns, hflip=is_mirrored))
    assert_shows(path, pictures)


@pytest.mark.parametrize(("suffix", "width"), [("mp4", 60), ("mkv", 60), ("mts", 120)])
def test_pixels_become_square(tmp_path, pictures, suffix, width):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(90, width)

    stored = [cv2.resize(picture, (width, 60), interpolation=cv2.INTER_AREA) for picture in pictures]
    assert_shows(encode(tmp_path / f"a.{suffix}", stored, prepare=prepare), pictures, within=8)


def test_a_thermal_video_is_stretched(tmp_path):
    ramp = np.arange(256).reshape(16, 16)
    path = encode(tmp_path / "a.mkv", [(29315 + 6 * ramp).astype(np.uint16)], None, "ffv1", ("gray16le",) * 2)
    assert_shows(path, [np.dstack([ramp] * 3)], within=0)


@pytest.mark.parametrize(
    ("name", "container"), [("a.MTS", "mpegts"), ("a.3gp", "3gp"), ("a", "mp4"), ("a.jpg", "matroska"), ("a.x", "h264")]
)
def test_a_video_is_known_by_its_content(tmp_path, pictures, name, container):
    assert_shows(path := encode(tmp_path / name, pictures, container), pictures)
    Image.fromarray(pictures[0]).save(path, "JPEG")
    assert not is_video(path)


def test_other_files_are_no_videos(tmp_path, pictures):
    first, *rest = map(Image.fromarray, pictures)
    first.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=rest)
    first.save(tmp_path / "one.gif")
    small = first.resize((9, 6))
    small.encoderinfo = {"tiffinfo": {254: 1}}  # a thumbnail
    first.save(tmp_path / "thumbnail.tif", save_all=True, append_images=[small])
    (tmp_path / "a.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nwords\n")
    (tmp_path / "empty").touch()
    for seed in range(20):
        (tmp_path / f"{seed}.bin").write_bytes(np.random.default_rng(seed).bytes(5000))
    assert [path.name for path in [tmp_path, *tmp_path.iterdir()] if is_video(path)] == []


@pytest.mark.parametrize(("suffix", "step"), [("tif", 0.2), ("gif", 0.1), ("png", 0.1), ("webp", 0.1)])
def test_pages_are_frames(tmp_path, pictures, suffix, step):
    first, *rest = map(Image.fromarray, pictures)
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=100, lossless=True)
    assert_shows(path, pictures, within=0)
    assert [frame[:2] for frame in frames(path, 2, page_rate=5)] == [(0, 0), (2, 2 * step)]
    assert frame_rate(path, page_rate=5) == pytest.approx(1 / step)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_damaged_pages_give_frames_or_one_message(tmp_path, pictures, suffix):
    first, *rest = (Image.fromarray(picture).resize((9, 6)) for picture in pictures)
    first.save(whole := tmp_path / f"whole.{suffix}", save_all=True, append_images=rest)
    rng, refused = np.random.default_rng(0), 0
    for attempt in range(80):
        content = np.frombuffer(whole.read_bytes(), np.uint8).copy()
        content[rng.integers(0, len(content), 2)] = rng.integers(0, 16, 2)
        (path := tmp_path / f"{attempt}.{suffix}").write_bytes(content[: rng.integers(1, 3 * len(content))].tobytes())
        try:
            assert not is_video(path) or len(list(frames(path, 1))) == frame_count(path)
        except GroundingError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused < 80


def test_wide_pages_are_their_plain_twins(tmp_path, pictures):
    cv2.imwritemulti(str(tmp_path / "a.tif"), [picture[..., ::-1].astype(np.uint16) * 16 for picture in pictures])
    assert_shows(tmp_path / "a.tif", pictures, within=0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clip.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, pictures, name, text):
    encode(tmp_path / "other.ts", pictures)
    (path := tmp_path / name).write_text(text)
    assert is_video(path) == (name == "clip.mp4")
    with pytest.raises(GroundingError, match="not a video"):
        list(frames(path, 1))


def test_a_drawn_video_has_the_colours_that_its_tags_say(tmp_path):
    write_video(path := tmp_path / "a.mp4", [np.full((720, 1280, 3), (200, 30, 30), np.uint8)], 25)
    with av.open(str(path)) as video:
        frame = next(video.decode(video=0))
        # ITU-T H.273: 6 is the matrix of BT.601, and 1 is BT.709. In FFmpeg, range 1 is from 16 to 235.
        assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (6, 1, 1, 1)
        assert frame.to_ndarray()[0, 0] == pytest.approx(16 + 219 / 255 * (0.299 * 200 + 0.701 * 30), abs=1.5)


def test_a_larger_picture_is_drawn_whole(tmp_path, pictures):
    write_video(path := tmp_path / "a.mp4", [pictures[0], pictures[0].repeat(2, 0).repeat(2, 1)], 25)
    assert_shows(path, [pictures[0]] * 2, within=20)


LEFT_THREADS = """
import gc, os, sys, time
from pathlib import Path
import numpy as np
from mmground.pictures.videos import frames, video_writer

def report():
    time.sleep(0.2)  # a joined thread is listed for a moment longer
    print(len(os.listdir("/proc/self/task")) - before)

gc.disable()
path, before = Path(sys.argv[1]), len(os.listdir("/proc/self/task"))
with video_writer(path, 10) as add:
    for shade in range(5):
        add(np.full((480, 640, 3), shade, np.uint8))
report()
kept = list(frames(path, 1))
report()
unfinished = frames(path, 1)
next(unfinished)
report()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_no_thread_outlives_a_video(tmp_path):
    """A forked process, such as a data loader's worker, would wait for it for ever when it frees the thread's owner."""
    result = subprocess.run([sys.executable, "-c", LEFT_THREADS, tmp_path / "clip.mp4"], capture_output=True, text=True)
    assert result.stdout.split() == ["0", "0", "0"], result.stderr
