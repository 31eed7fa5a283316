"""A model whose answers are known: it finds patches of a named colour, unless they are small for their image."""

import numpy as np
import pytest
from scipy import ndimage

from mmground.formats.predictions import Predictions
from mmground.pictures.videos import video_writer
from mmground.spans import phrase_text
from mmground.toolkit.inference.base import Inferencer
from mmground.toolkit.inference.results import Result

CHANNELS = {"red": 0, "green": 1, "blue": 2}


class ColourFinder(Inferencer):
    """A patch scores its brightness. With `chooses_one`, the leftmost scores that and the others next to nothing."""

    score_threshold, classes, input_side, identity = 0.5, None, 100, "colours"

    def __init__(self, masker=None):
        self.masker, self.asked = masker, []

    def key(self):
        return "colours"

    def forward(self, requests):
        self.asked += [request.photo.rgb.shape[:2] for request in requests]
        return [self._answer(request) for request in requests]

    def _answer(self, request):
        rgb, found = request.photo.rgb, []
        phrases = request.phrases or [[[0, len(request.text)]]]
        prompts = request.metainfo.get("class_prompts") or [phrase_text(request.text, spans) for spans in phrases]
        for label, prompt in enumerate(prompts):
            plane = rgb[..., next((channel for name, channel in CHANNELS.items() if name in prompt), 1)]
            patches = ndimage.find_objects(ndimage.label(plane.astype(int) - rgb.min(2) > 40)[0])
            for place, (y, x) in enumerate(sorted(patches, key=lambda patch: patch[1].start)):
                if max(x.stop - x.start, y.stop - y.start) >= max(rgb.shape) / 25:
                    score = np.median(plane[y, x]) / 255 * (0.01 if place and self.chooses_one else 1)
                    found.append((score, [x.start, y.start, x.stop, y.stop], label))
        scores, boxes, labels = zip(*sorted(found, reverse=True), strict=True) if found else ((), (), ())
        boxes, spans = np.array(boxes, float).reshape(-1, 4), [phrases[label] for label in labels]
        predictions = Predictions(0, boxes, np.array(scores, float), spans, labels=np.array(labels, int))
        return Result(request, predictions, {"ori_shape": rgb.shape[:2]})


def scene(size, *patches):
    """An RGB image of (width, height), with a rectangle for each (box, colour)."""
    rgb = np.full((size[1], size[0], 3), 20, np.uint8)
    for (left, top, right, bottom), colour in patches:
        rgb[max(top, 0) : bottom, max(left, 0) : right] = colour
    return rgb


def street(frame):
    """Two red things pass each other. A blue one enters at frame 10, and a red one flickers in frame 5 alone."""
    patches = [((10 + 6 * frame, 10, 40 + 6 * frame, 40), (250, 20, 20))]
    patches += [((150 - 6 * frame, 50, 180 - 6 * frame, 80), (200, 20, 20))] * (frame not in (12, 13))
    patches += [((20, 90, 44, 114), (20, 20, 250))] * (frame >= 10) + [((150, 90, 170, 110), (250, 20, 20))] * (
        frame == 5
    )
    return scene((200, 120), *patches)


@pytest.fixture(scope="session")
def street_video(tmp_path_factory):
    with video_writer(path := tmp_path_factory.mktemp("street") / "street.mp4", 10) as add:
        for frame in range(20):
            add(street(frame))
    return path


@pytest.fixture(scope="session")
def small_masker():
    from mmground.toolkit.inference.postprocessing.masks import Masker

    return Masker(size=256)


@pytest.fixture
def finder(monkeypatch, tmp_path, request):
    """It is also the model of `infer` and `label`, which run in a temporary folder."""
    model = ColourFinder(request.getfixturevalue("small_masker") if "small_masker" in request.fixturenames else None)
    for command in ("infer", "label"):
        monkeypatch.setattr(f"mmground.toolkit.cli.{command}.load_any_inferencer", lambda *_, **__: model)
    monkeypatch.chdir(tmp_path)
    return model
