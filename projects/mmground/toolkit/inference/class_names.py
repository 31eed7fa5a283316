"""A model's classes are asked by their prompts, wherever a request names them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmground.formats.class_lists import OR, known_prompts, name_key
from mmground.spans import merge_spans, phrase_text, replace_text
from mmground.toolkit.inference.requests import Request
from mmground.visualization.detections import predicted_spans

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


def with_prompts(request: Request, known: Mapping[str, str]) -> Request:
    """The request as the model is asked it. `known` maps the model's class names to their prompts."""
    if prompts := request.metainfo.get("class_prompts"):
        names = [phrase_text(request.text, spans) for spans in request.phrases]
        return replace(request, metainfo={**request.metainfo, "class_prompts": known_prompts(names, prompts, known)})
    if not (edits := _names_in(request.text, known)):
        return request
    text, phrases = replace_text(request.text, request.phrases, edits)
    return replace(request, text=text, phrases=phrases)


def restore_names(request: Request, sample: Any, known: Mapping[str, str]) -> None:
    """Give the answer to `with_prompts(request)` the request's own text, and spans in it."""
    if request.metainfo.get("class_prompts") or not (edits := _names_in(request.text, known)):
        return
    places = replace_text(request.text, [[edit[:2] for edit in edits]], edits)[1][0]
    reverse = [(*place, request.text[start:end]) for place, (start, end, _) in zip(places, edits, strict=True)]
    phrases = list(map(merge_spans, replace_text(sample.text, predicted_spans(sample), reverse)[1]))
    sample.pred_instances.set_field([list(map(list, spans)) for spans in phrases], "spans")
    sample.pred_instances.set_field([phrase_text(request.text, spans) for spans in phrases], "label_names")
    sample.set_field(request.text, "text", field_type="metainfo")
    if request.phrases:
        sample.set_field(request.phrases, "tokens_positive", field_type="metainfo")
