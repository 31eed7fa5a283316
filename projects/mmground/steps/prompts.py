"""Several prompts for one class, as in `tool=hammer|wrench`. Each is asked alone; a thing keeps its best score."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmground.formats.class_lists import OR, class_caption, default_prompt
from mmground.formats.limits import MAX_PHRASES, check_limit
from mmground.runtime.queries import Query
from mmground.spans import phrase_text
from mmground.steps.merging import columns_of, objects, set_columns, without_repeats

_SAME_THING_IOU = 0.6


def alternatives(name: str, prompt: str) -> list[str]:
    """A class's prompts. A name that serves as its own prompt is one, whatever it holds."""
    parts = [] if prompt == default_prompt(name) else [part for part in map(str.strip, prompt.split(OR)) if part]
    return list(dict.fromkeys(parts)) or [prompt]


def _of_each_class(query: Query) -> list[list[str]]:
    names = (phrase_text(query.text, spans) for spans in query.phrases)  # type: ignore[arg-type]
    return list(map(alternatives, names, query.metainfo["class_prompts"]))


def spread(query: Query) -> Query:
    """The query with a class for each prompt; the query itself where no class has several."""
    if not any(OR in prompt for prompt in query.metainfo.get("class_prompts") or ()):
        return query
    prompts = [prompt for own in _of_each_class(query) for prompt in own]
    check_limit(len(prompts), MAX_PHRASES, "prompts")
    text, phrases = class_caption(prompts)
    return replace(query, text=text, phrases=phrases, metainfo={**query.metainfo, "class_prompts": prompts})


def gather(query: Query, sample: Any) -> None:
    """Turn the answer to a query that was `spread` into the answer to the query."""
    owners = np.repeat(np.arange(len(query.phrases)), list(map(len, _of_each_class(query))))
    columns = columns_of(sample)
    columns.pop("phrase_scores", None)
    columns["view"] = columns["labels"].astype(int)
    columns["labels"] = labels = owners[columns["view"]]
    columns["spans"] = objects(query.phrases[label] for label in labels)
    if "label_names" in columns:
        columns["label_names"] = objects(phrase_text(query.text, spans) for spans in columns["spans"])
    set_columns(sample, without_repeats(columns, _SAME_THING_IOU))
    own = {"text": query.text, "tokens_positive": query.phrases, "class_prompts": query.metainfo["class_prompts"]}
    for name, value in own.items():
        sample.set_field(value, name, field_type="metainfo")
