"""Videos of any rate, whole and cut short. OpenCV checks what PyAV reads and writes."""

import struct
import subprocess
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from mmground.errors import GroundingError
from mmground.pictures.videos import frame_count, frame_rate, frames, video_writer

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
        stream.width, stream.height, stream.thread_count = 64, 48, 1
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


def test_a_phones_upright_video_is_turned_as_opencv_turns_it(tmp_path, blocks):
    write_video(path := tmp_path / "phone.mp4", [np.array(blocks(0))] * 2, 30)
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 65536, 0, -65536, 0)  # a quarter turn, as phones mark it
    path.write_bytes(data)
    ours, theirs = next(frames(path, 1)).rgb, cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert ours.shape == (90, 60, 3) and np.abs(ours - theirs.astype(int)).mean() < 8


def test_a_playlist_under_a_videos_name_opens_no_other_file(tmp_path):
    record(tmp_path / "other.avi", range(3))
    (path := tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(GroundingError, match="not a video"):
        list(frames(path, 1))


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
