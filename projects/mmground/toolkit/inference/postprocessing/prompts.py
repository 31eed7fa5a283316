"""Several prompts for one class, as in `tool=hammer|wrench`. Each runs alone; an object keeps its best score."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mmground.formats.class_lists import OR, class_caption, default_prompt
from mmground.formats.limits import MAX_PHRASES, check_limit
from mmground.toolkit.inference.postprocessing.merging import nms_across
from mmground.toolkit.inference.requests import Request
from mmground.toolkit.inference.results import Result

Forward = Callable[[list[Request]], list[Result]]
_SAME_OBJECT_IOU = 0.6


def alternatives(name: str, prompt: str) -> list[str]:
    """A class's prompts. A name that serves as its own prompt is one, whatever it holds."""
    parts = [] if prompt == default_prompt(name) else [part for part in map(str.strip, prompt.split(OR)) if part]
    return list(dict.fromkeys(parts)) or [prompt]


def run_prompts(forward: Forward, requests: Sequence[Request]) -> list[Result]:
    """`forward`, with each of a class's prompts as a class of its own, and those merged again."""
    results = forward(list(map(_spread, requests)))
    pairs = zip(requests, results, strict=True)
    return [_gather(request, result) if _has_several(request) else result for request, result in pairs]


def _has_several(request: Request) -> bool:
    return any(OR in prompt for prompt in request.class_prompts)


def _spread(request: Request) -> Request:
    if not _has_several(request):
        return request
    prompts = [prompt for some in map(alternatives, request.names, request.class_prompts) for prompt in some]
    check_limit(len(prompts), MAX_PHRASES, "prompts")
    text, phrases = class_caption(prompts)
    return replace(request, text=text, phrases=phrases, metainfo={**request.metainfo, "class_prompts": prompts})


def _gather(request: Request, result: Result) -> Result:
    counts = [len(some) for some in map(alternatives, request.names, request.class_prompts)]
    prompts = np.asarray(result.predictions.labels)
    labels = np.repeat(np.arange(len(counts)), counts)[prompts]
    spans = [request.phrases[label] for label in labels]
    merged = replace(result.predictions, labels=labels, spans=spans, phrase_scores=None)
    return replace(result, request=request, predictions=nms_across(merged, prompts, _SAME_OBJECT_IOU))
