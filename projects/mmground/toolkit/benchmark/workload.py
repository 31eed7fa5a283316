"""What is measured, and the synthetic samples that it is measured on."""

import math
import random
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmground.formats import Records
from mmground.formats.text_files import write_json_lines
from mmground.pictures.scenes import WORDS

IMAGE_SIZE = (640, 480)
CAPTIONS = 5  # of an image, as in Flickr30k
PAN_SIZE, PAN_BOXES = (1920, 1080), 5


@dataclass(frozen=True)
class Job:
    """The options of `mmground benchmark`, under their names there."""

    folder: Path  # takes the synthetic samples
    records: Records | None  # those of --data
    model: str
    weights: str | None
    device: str | None
    cfg_options: dict[str, Any]
    trust: bool
    size: int | None
    batch_size: int
    rounds: int
    images: int
    words: int
    class_count: int
    cmap_samples: int
    no_peer: bool
    onnx_peer: Path | None


def photograph(folder: Path, number: int) -> Path:
    """A JPEG file with edges at every scale, which takes about as long to decode as a photograph."""
    path = folder / f"{number}.jpg"
    if not path.exists():
        generator = np.random.default_rng(number)
        pixels = np.full((*IMAGE_SIZE[::-1], 3), 115.0)
        for cells in (2, 5, 13, 37, 101):
            blocks = generator.normal(size=(cells, cells, 1)) + 0.5 * generator.normal(size=(cells, cells, 3))
            rows, columns = (np.arange(side) * cells // side for side in IMAGE_SIZE[::-1])
            pixels += 50 * cells**-0.3 * blocks[rows][:, columns]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def pan(folder: Path, count: int) -> list[np.ndarray]:
    """The frames of a camera that turns slowly."""
    with Image.open(photograph(folder, 0)) as image:
        first = np.asarray(image.resize(PAN_SIZE))
    return [np.roll(first, number, 1) for number in range(count)]


def caption(number: int, words: int) -> str:
    return " ".join(random.Random(number).choices(WORDS, k=words))


def class_names(count: int) -> list[str]:
    length = max(2, math.ceil(math.log(count, len(WORDS))))
    return [" ".join(words) for words in islice(product(WORDS, repeat=length), count)]


def training_file(job: Job, samples: int) -> Path:
    """A data set with an image and a caption for each sample. Its first and its last word have a box each."""
    lines = []
    for number in range(samples):
        text = caption(number, job.words)
        spans = {(0, len(text.split()[0])): [90, 70, 380, 330], (text.rfind(" ") + 1, len(text)): [270, 190, 520, 420]}
        phrases = [{"spans": [span], "boxes": [box]} for span, box in spans.items()]
        lines.append({"id": number, "image": photograph(job.folder, number).name, "text": text, "phrases": phrases})
    write_json_lines(path := job.folder / "train.jsonl", lines)
    return path
