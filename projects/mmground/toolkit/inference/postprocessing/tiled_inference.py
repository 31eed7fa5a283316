"""Asking a model each prompt and each tile of some requests, and merging what it answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from mmground.errors import GroundingError
from mmground.toolkit.inference.postprocessing import prompts
from mmground.toolkit.inference.postprocessing.merging import columns_of, set_columns
from mmground.toolkit.inference.postprocessing.places import tiled_parts, with_counts, within
from mmground.toolkit.inference.postprocessing.tile_merger import TileMerger, windows
from mmground.toolkit.inference.requests import Photo, Request

Forward = Callable[[list[Request]], list[Any]]


def ask_prompts(forward: Forward, requests: Sequence[Request]) -> list[Any]:
    asked = list(map(prompts.spread, requests))
    samples = forward(asked)
    for request, spread, sample in zip(requests, asked, samples, strict=True):
        if spread is not request:
            prompts.gather(request, sample)
    return samples


def ask_tiles(
    forward: Forward,
    requests: Sequence[Request],
    side: int,
    at_once: int,
    chooses_one: bool,
    tuned: Collection[str] = (),
) -> list[Any]:
    """Answer the requests of one image. Only a batch of `at_once` tiles is in memory beside it.

    Words about the whole image are asked only of that, unless they are one of the model's `tuned` prompts.
    """
    photo = requests[0].photo
    height, width = photo.rgb.shape[:2]
    if not (parts := windows(width, height, side, photo.name)):
        return forward(list(requests))
    if any("candidates" in request.metainfo for request in requests):
        raise GroundingError("candidates are chosen in the whole image, so they take no tiles")
    wholes = forward(list(requests))
    pairs = zip(requests, wholes, strict=True)
    tiled = [(request, whole, spans) for request, whole in pairs if (spans := tiled_parts(request, tuned))]
    mergers, step = (
        [TileMerger(columns_of(whole), width, height) for _, whole, _ in tiled],
        max(at_once // len(requests), 1),
    )
    for start in range(0, len(parts), step) if tiled else ():
        batch = parts[start : start + step]
        tiles = [Photo(photo.rgb[top:bottom, left:right]) for left, top, right, bottom in batch]
        samples = iter(forward([replace(request, photo=tile) for tile in tiles for request, _, _ in tiled]))
        for window in batch:
            for merger, (_, _, spans) in zip(mergers, tiled, strict=True):
                merger.add(window, within(columns_of(next(samples)), spans))
    for merger, (request, whole, _) in zip(mergers, tiled, strict=True):
        set_columns(whole, with_counts(request, merger.merged(chooses_one)))
        whole.set_field(side, "tile", field_type="metainfo")
    return wholes
