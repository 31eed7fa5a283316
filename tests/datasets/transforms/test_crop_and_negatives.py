import json

import numpy as np
import pytest

import mmground.register  # noqa: F401
from mmground.datasets.transforms import AddNegativePhrases, BoxKeepingCrop
from mmground.formats import read_records
from mmground.spans import phrase_text


@pytest.mark.parametrize("seed", range(10))
def test_a_crop_keeps_every_box_on_its_pixels(seed):
    np.random.seed(seed)
    image = np.zeros((90, 120, 3), np.uint8)
    corners = np.random.randint(0, 70, (3, 2))
    boxes = np.concatenate([corners, corners + np.random.randint(2, 20, (3, 2))], 1)
    for channel, (x1, y1, x2, y2) in enumerate(boxes):
        image[y1:y2, x1:x2, channel] = 1
    result = BoxKeepingCrop(min_size=40)({"img": image, "gt_bboxes": boxes.astype(np.float32)})
    assert min(result["img"].shape[:2]) >= 40 and result["img"].size < image.size
    for channel, box in enumerate(result["gt_bboxes"].tolist()):
        rows, columns = result["img"][..., channel].nonzero()
        assert box == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_negatives_share_no_head_word_with_any_caption_of_the_image(tmp_path):
    captions = [("a", "A man runs", "A man"), ("a", "a puppy and children", "a puppy")]
    others = ["two men", "the puppies", "a child", "a man in a hat", "a red kite", "some boats"]
    captions += [("b", phrase, phrase) for phrase in others]
    lines = [
        json.dumps({"image": f"{image}.jpg", "text": text, "phrases": [{"text": phrase, "boxes": [[0, 0, 5, 5]]}]})
        for image, text, phrase in captions
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    transform = AddNegativePhrases(dict(path=tmp_path / "data.jsonl"), prob=1.0)
    np.random.seed(0)
    seen = set()
    for _ in range(40):
        result = transform(read_records(tmp_path / "data.jsonl")[0])
        first, *negatives = (phrase_text(result["text"], spans) for spans in result["tokens_positive"])
        assert first == "A man" and [item["bbox_label"] for item in result["instances"]] == [0]
        seen.update(negatives)
    assert seen == {"a red kite", "some boats"}
