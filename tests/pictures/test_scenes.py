import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from mmground.datasets.shapes import ShapesDataset
from mmground.pictures import scenes


def objects_in(path):
    """(colour, shape, box) of each object, read from the pixels alone."""
    pixels = np.array(Image.open(path))
    for colour, rgb in scenes.COLOURS.items():
        labels, _ = ndimage.label((pixels == rgb).all(-1), np.ones((3, 3)))
        for number, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
            filled = (labels[rows, columns] == number).mean()
            shape = "square" if filled > 0.95 else "circle" if filled > 0.68 else "triangle"
            yield colour, shape, [columns.start, rows.start, columns.stop, rows.stop]


def answer(words, objects):
    """The boxes that a reader takes the words to mean."""
    centre = lambda box: box[0] + box[2]  # noqa: E731
    if relation := re.fullmatch(r"(the [\w ]+?) (left|right) of (.+)", words):
        [landmark], sign = answer(relation[3], objects), 1 if relation[2] == "right" else -1
        return [box for box in answer(relation[1], objects) if sign * (centre(box) - centre(landmark)) > 0]
    if side := re.fullmatch(r"(the [\w ]+) on the (left|right)", words):
        return [(min if side[2] == "left" else max)(answer(side[1], objects), key=centre)]
    wanted = {word.rstrip("s") for word in words.split()} & {*scenes.COLOURS, *scenes.SHAPES}
    return [box for colour, shape, box in objects if wanted <= {colour, shape}]


@pytest.mark.parametrize("kind", scenes.KINDS)
def test_each_caption_means_exactly_its_boxes(tmp_path, kind):
    records = [json.loads(line) for line in scenes.generate(tmp_path, 80, 0, kind).read_text().splitlines()]
    assert len({(record["image"], record["text"]) for record in records}) == 320
    for record in records:
        objects, text = list(objects_in(tmp_path / record["image"])), record["text"]
        assert len({shape for _, shape, _ in objects}) < len(objects) <= 4 + (kind == "alike")
        assert set(text.split()) <= {*scenes.WORDS, "ones"}
        for number, phrase in enumerate(record["phrases"]):
            [[start, end]] = phrase["spans"]
            whole = " of " not in text or number > 0  # else its landmark is the next phrase
            words = text[start:end] if whole else text[start:]
            assert sorted(phrase["boxes"]) == sorted(answer(words, objects)), text
    box_counts = {len(phrase["boxes"]) for record in records for phrase in record["phrases"]}
    assert box_counts >= {1, 2} if kind != "referring" else box_counts == {1}
    assert any(("on the left" if kind == "alike" else "left of") in record["text"] for record in records)


def test_splits_share_no_scene_and_can_be_generated_by_several_ranks_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda split: ShapesDataset(split, 30, data_root=tmp_path), ["train"] * 3 + ["val"]))
    assert [len(dataset) for dataset in datasets] == [120] * 4
    assert len({path.read_bytes() for path in tmp_path.glob("*/*.png")}) == 60
    assert len(list(tmp_path.glob("*/*"))) == 62
