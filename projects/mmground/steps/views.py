"""Asking a model each prompt and each tile of some queries, and merging what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mmground.errors import GroundingError
from mmground.runtime.queries import Photo, Query
from mmground.steps import prompts
from mmground.steps.merging import columns_of, set_columns
from mmground.steps.tiles import Mosaic, windows

Forward = Callable[[list[Query]], list[Any]]


def ask_prompts(forward: Forward, queries: Sequence[Query]) -> list[Any]:
    asked = list(map(prompts.spread, queries))
    samples = forward(asked)
    for query, spread, sample in zip(queries, asked, samples, strict=True):
        if spread is not query:
            prompts.gather(query, sample)
    return samples


def ask_tiles(forward: Forward, queries: Sequence[Query], side: int, at_once: int, chooses_one: bool) -> list[Any]:
    """Answer the queries of one image. Only a batch of `at_once` tiles is in memory beside it."""
    photo = queries[0].photo
    height, width = photo.rgb.shape[:2]
    if not (parts := windows(width, height, side, photo.name)):
        return forward(list(queries))
    if any("candidates" in query.metainfo for query in queries):
        raise GroundingError("candidates are chosen in the whole image, so they take no tiles")
    wholes, step = forward(list(queries)), max(at_once // len(queries), 1)
    mosaics = [Mosaic(columns_of(whole), width, height) for whole in wholes]
    for start in range(0, len(parts), step):
        batch = parts[start : start + step]
        tiles = [Photo(photo.rgb[top:bottom, left:right]) for left, top, right, bottom in batch]
        samples = iter(forward([replace(query, photo=tile) for tile in tiles for query in queries]))
        for window in batch:
            for mosaic in mosaics:
                mosaic.add(window, columns_of(next(samples)))
    for whole, mosaic in zip(wholes, mosaics, strict=True):
        set_columns(whole, mosaic.merged(chooses_one))
        whole.set_field(side, "tile", field_type="metainfo")
    return wholes
