"""Files for each of mmdet's data sets, of one picture: a red box on the left, and a blue one on the right."""

import json
from pathlib import Path

import mmdet
import numpy as np
import pytest
from mmengine.config import Config
from PIL import Image

from mmground.spans import find_phrase

WIDTH, HEIGHT = 96, 32
BOXES = {"red": [8, 4, 40, 28], "blue": [60, 8, 90, 26]}
CAPTION = "  no green , left red and right blue"
PHRASES = {"green": "no green", "red": "left red", "blue": "right blue"}
CLASSES = ("green", "red", "yellow", "blue")


def picture():
    """In RGB."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for channel, (left, top, right, bottom) in zip((0, 2), BOXES.values(), strict=True):
        pixels[top:bottom, left:right, channel] = 255
    return pixels


def colour_at(bgr, box):
    """The colour in the middle of an xyxy box of a (3, H, W) input."""
    blue, _, red = bgr[:, int((box[1] + box[3]) / 2), int((box[0] + box[2]) / 2)].tolist()
    return "red" if red > blue + 20 else "blue" if blue > red + 20 else "nothing"


def _spans(colour):
    return [list(find_phrase(CAPTION, PHRASES[colour]))]


def _annotation(number, image_id, colour, **fields):
    left, top, right, bottom = BOXES[colour]
    bbox, outline = [left, top, right - left, bottom - top], [left, top, right, top, right, bottom, left, bottom]
    return dict(id=number, image_id=image_id, bbox=bbox, area=500, iscrowd=0, segmentation=[outline], **fields)


def _files():
    image, line = (
        dict(file_name="a.png", width=WIDTH, height=HEIGHT),
        dict(filename="a.png", width=WIDTH, height=HEIGHT),
    )
    one_class = [dict(id=1, name="object")]
    # The first region's box is outside the picture, so ODVGDataset drops it and its labels start at 1.
    regions = [
        dict(bbox=BOXES.get(colour, [200, 0, 210, 9]), phrase=words, tokens_positive=_spans(colour))
        for colour, words in PHRASES.items()
    ]
    labels = {name: 2 * row + 1 for row, name in enumerate(CLASSES)}
    instances = [dict(bbox=box, label=labels[colour]) for colour, box in BOXES.items()]
    phrases = [dict(text=PHRASES[colour], boxes=[box]) for colour, box in BOXES.items()]
    return {
        "ours.jsonl": dict(image="a.png", text=CAPTION, phrases=phrases),
        "vg.jsonl": dict(line, grounding=dict(caption=CAPTION, regions=regions)),
        "od.jsonl": dict(line, detection=dict(instances=instances)),
        "labels.json": {label: name for name, label in labels.items()},
        "coco.json": dict(
            images=[dict(image, id=7)],
            categories=[dict(id=label, name=name) for name, label in labels.items()],
            annotations=[_annotation(row + 1, 7, name, category_id=labels[name]) for row, name in enumerate(BOXES)],
        ),
        "refcoco.json": dict(
            images=[dict(image, id=8, caption="right blue", dataset_name="refcoco")],
            categories=one_class,
            annotations=[_annotation(1, 8, "blue", category_id=18)],
        ),
        # A phrase has no box, and the phrases' ids are not in the caption's order.
        "flickr.json": dict(
            images=[dict(image, id=9, caption=CAPTION, tokens_positive_eval=list(map(_spans, PHRASES)))],
            categories=one_class,
            annotations=[
                _annotation(row + 1, 9, name, category_id=1, phrase_ids=50 - row, tokens_positive=_spans(name))
                for row, name in enumerate(BOXES)
            ],
        ),
    }


DATA_SETS = {
    "ODVGDataset-VG": dict(type="ODVGDataset", ann_file="vg.jsonl", return_classes=True),
    "ODVGDataset-OD": dict(type="ODVGDataset", ann_file="od.jsonl", label_map_file="labels.json", return_classes=True),
    "MDETRStyleRefCocoDataset": dict(type="MDETRStyleRefCocoDataset", ann_file="refcoco.json"),
    "Flickr30kDataset": dict(type="Flickr30kDataset", ann_file="flickr.json"),
    "CocoDataset": dict(type="CocoDataset", ann_file="coco.json", metainfo=dict(classes=CLASSES), return_classes=True),
    "GroundingDataset": dict(type="GroundingDataset", ann_file="ours.jsonl"),
    "GroundingDataset-classes": dict(type="GroundingDataset", ann_file="coco.json"),
}


def data_set(name, pipeline, **settings):
    """A data set's config, for use in the folder of `mmdet_files`."""
    return {**DATA_SETS[name], "data_prefix": dict(img=""), "pipeline": pipeline, **settings}


def mmdet_config(name):
    return Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / name)


@pytest.fixture
def mmdet_files(tmp_path, monkeypatch):
    """Makes the working folder one with the files, and with the tokenizer that mmdet's configs name."""
    Image.fromarray(picture()).save(tmp_path / "a.png")
    for name, content in _files().items():
        (tmp_path / name).write_text(json.dumps(content))
    (tokenizer := tmp_path / "bert-base-uncased").mkdir()
    (tokenizer / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *CLASSES]))
    (tokenizer / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    monkeypatch.chdir(tmp_path)
    return tmp_path
