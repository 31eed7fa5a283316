"""Records of benchmarks in which each image has its own list of prompts."""

from typing import Any

from mmground.errors import GroundingError
from mmground.formats.class_lists import class_caption, default_prompt
from mmground.formats.records import Record, make_record


def listed_record(
    img_id: int | str, path: str, size: tuple[int | None, int | None], texts: dict[str, str], **benchmark: Any
) -> Record:
    """A record without boxes, whose phrases are the `texts` of some category ids."""
    if not texts:
        raise GroundingError("the image has no description to be scored on")
    (text, phrases), prompts = class_caption(list(texts.values())), list(map(default_prompt, texts.values()))
    record = make_record(img_id, path, size, text, phrases, [])
    return {**record, "category_ids": list(texts), "class_prompts": prompts, "benchmark": benchmark}
