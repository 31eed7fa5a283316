"""Asking a model each prompt and each tile of some queries, and merging what it answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from mmground.errors import GroundingError
from mmground.runtime.queries import Photo, Query
from mmground.steps import prompts
from mmground.steps.merging import columns_of, set_columns
from mmground.steps.places import tiled_parts, with_counts, within
from mmground.steps.tiles import Mosaic, windows

Forward = Callable[[list[Query]], list[Any]]


def ask_prompts(forward: Forward, queries: Sequence[Query]) -> list[Any]:
    asked = list(map(prompts.spread, queries))
    samples = forward(asked)
    for query, spread, sample in zip(queries, asked, samples, strict=True):
        if spread is not query:
            prompts.gather(query, sample)
    return samples


def ask_tiles(
    forward: Forward, queries: Sequence[Query], side: int, at_once: int, chooses_one: bool, tuned: Collection[str] = ()
) -> list[Any]:
    """Answer the queries of one image. Only a batch of `at_once` tiles is in memory beside it.

    Words about the whole image are asked only of that, unless they are one of the model's `tuned` prompts.
    """
    photo = queries[0].photo
    height, width = photo.rgb.shape[:2]
    if not (parts := windows(width, height, side, photo.name)):
        return forward(list(queries))
    if any("candidates" in query.metainfo for query in queries):
        raise GroundingError("candidates are chosen in the whole image, so they take no tiles")
    wholes = forward(list(queries))
    pairs = zip(queries, wholes, strict=True)
    tiled = [(query, whole, spans) for query, whole in pairs if (spans := tiled_parts(query, tuned))]
    mosaics, step = [Mosaic(columns_of(whole), width, height) for _, whole, _ in tiled], max(at_once // len(queries), 1)
    for start in range(0, len(parts), step) if tiled else ():
        batch = parts[start : start + step]
        tiles = [Photo(photo.rgb[top:bottom, left:right]) for left, top, right, bottom in batch]
        samples = iter(forward([replace(query, photo=tile) for tile in tiles for query, _, _ in tiled]))
        for window in batch:
            for mosaic, (_, _, spans) in zip(mosaics, tiled, strict=True):
                mosaic.add(window, within(columns_of(next(samples)), spans))
    for mosaic, (query, whole, _) in zip(mosaics, tiled, strict=True):
        set_columns(whole, with_counts(query, mosaic.merged(chooses_one)))
        whole.set_field(side, "tile", field_type="metainfo")
    return wholes
