"""A model's classes are asked by their prompts, wherever a request names them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmground.formats.class_lists import OR, known_prompts, name_key
from mmground.pictures.findings import predicted_spans
from mmground.runtime.queries import Query
from mmground.spans import merge_spans, phrase_text, replace_text

Edits = list[tuple[int, int, str]]
# In a sentence, a name counts only as a whole noun phrase, so that a class "red" leaves "the red car" alone.
_BEFORE = r"(?:^|[,.;\n]|\b(?:an?|the|and|all|each|every|one|left|right|\w+(?:most|est))\s)\s*"
_AFTER = r"\s*(?:$|[,.;!?\n])|\s+(?:and|or|on|in|at|by|to|with|without|near|next|beside|above|below|left|right)\b"


def _names_in(text: str, known: Mapping[str, str]) -> Edits:
    prompts = {name_key(name): prompt for name, prompt in known.items() if name_key(name) != name_key(prompt)}
    names = "|".join(r"[\s_]+".join(map(re.escape, key.split())) for key in sorted(prompts, key=len, reverse=True))
    matches = re.finditer(f"{_BEFORE}({names})(?={_AFTER})", text, re.IGNORECASE) if prompts else ()
    found = ((*match.span(1), prompts.get(name_key(match[1]))) for match in matches)
    return [(start, end, prompt) for start, end, prompt in found if prompt and OR not in prompt]


def text_with_prompts(text: str, known: Mapping[str, str]) -> str:
    return replace_text(text, [], _names_in(text, known))[0]


def with_prompts(query: Query, known: Mapping[str, str]) -> Query:
    """The query as the model is asked it. `known` maps the model's class names to their prompts."""
    if prompts := query.metainfo.get("class_prompts"):
        names = [phrase_text(query.text, spans) for spans in query.phrases]
        return replace(query, metainfo={**query.metainfo, "class_prompts": known_prompts(names, prompts, known)})
    if not (edits := _names_in(query.text, known)):
        return query
    text, phrases = replace_text(query.text, query.phrases, edits)
    return replace(query, text=text, phrases=phrases)


def restore_names(query: Query, sample: Any, known: Mapping[str, str]) -> None:
    """Give the answer to `with_prompts(query)` the query's own text, and spans in it."""
    if query.metainfo.get("class_prompts") or not (edits := _names_in(query.text, known)):
        return
    places = replace_text(query.text, [[edit[:2] for edit in edits]], edits)[1][0]
    reverse = [(*place, query.text[start:end]) for place, (start, end, _) in zip(places, edits, strict=True)]
    phrases = list(map(merge_spans, replace_text(sample.text, predicted_spans(sample), reverse)[1]))
    sample.pred_instances.set_field([list(map(list, spans)) for spans in phrases], "spans")
    sample.pred_instances.set_field([phrase_text(query.text, spans) for spans in phrases], "label_names")
    sample.set_field(query.text, "text", field_type="metainfo")
    if query.phrases:
        sample.set_field(query.phrases, "tokens_positive", field_type="metainfo")
