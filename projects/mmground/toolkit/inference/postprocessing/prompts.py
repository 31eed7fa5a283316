"""Several prompts for one class, as in `tool=hammer|wrench`. Each is asked alone; a thing keeps its best score."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmground.formats.class_lists import OR, class_caption, default_prompt
from mmground.formats.limits import MAX_PHRASES, check_limit
from mmground.spans import phrase_text
from mmground.toolkit.inference.postprocessing.merging import columns_of, nms, objects, set_columns
from mmground.toolkit.inference.requests import Request

_SAME_THING_IOU = 0.6


def alternatives(name: str, prompt: str) -> list[str]:
    """A class's prompts. A name that serves as its own prompt is one, whatever it holds."""
    parts = [] if prompt == default_prompt(name) else [part for part in map(str.strip, prompt.split(OR)) if part]
    return list(dict.fromkeys(parts)) or [prompt]


def _of_each_class(request: Request) -> list[list[str]]:
    names = (phrase_text(request.text, spans) for spans in request.phrases)  # type: ignore[arg-type]
    return list(map(alternatives, names, request.metainfo["class_prompts"]))


def spread(request: Request) -> Request:
    """The request with a class for each prompt; the request itself where no class has several."""
    if not any(OR in prompt for prompt in request.metainfo.get("class_prompts") or ()):
        return request
    prompts = [prompt for own in _of_each_class(request) for prompt in own]
    check_limit(len(prompts), MAX_PHRASES, "prompts")
    text, phrases = class_caption(prompts)
    return replace(request, text=text, phrases=phrases, metainfo={**request.metainfo, "class_prompts": prompts})


def gather(request: Request, sample: Any) -> None:
    """Turn the answer to a request that was `spread` into the answer to the request."""
    owners = np.repeat(np.arange(len(request.phrases)), list(map(len, _of_each_class(request))))
    columns = columns_of(sample)
    columns.pop("phrase_scores", None)
    columns["view"] = columns["labels"].astype(int)
    columns["labels"] = labels = owners[columns["view"]]
    columns["spans"] = objects(request.phrases[label] for label in labels)
    if "label_names" in columns:
        columns["label_names"] = objects(phrase_text(request.text, spans) for spans in columns["spans"])
    set_columns(sample, nms(columns, _SAME_THING_IOU))
    own = {"text": request.text, "tokens_positive": request.phrases, "class_prompts": request.metainfo["class_prompts"]}
    for name, value in own.items():
        sample.set_field(value, name, field_type="metainfo")
