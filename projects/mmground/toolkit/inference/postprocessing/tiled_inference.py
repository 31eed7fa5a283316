"""Tiled inference: running a model on the whole image and on each of its tiles, and merging the predictions."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product

from mmground.errors import GroundingError
from mmground.toolkit.inference.postprocessing.places import tiled_parts, with_counts, within
from mmground.toolkit.inference.postprocessing.prompts import Forward
from mmground.toolkit.inference.postprocessing.tile_merger import TileMerger, windows
from mmground.toolkit.inference.requests import Photo, Request
from mmground.toolkit.inference.results import Result


def run_tiles(
    forward: Forward, requests: list[Request], side: int, at_once: int, chooses_one: bool, tuned: Collection[str] = ()
) -> list[Result]:
    """The results of one image's requests. Only a batch of `at_once` tiles is in memory beside the image.

    Words about the whole image run without tiles, unless they are one of the model's `tuned` prompts.
    """
    photo = requests[0].photo
    height, width = photo.rgb.shape[:2]
    if not (parts := windows(width, height, side, photo.name)):
        return forward(requests)
    if any("candidates" in request.metainfo for request in requests):
        raise GroundingError("candidates are chosen in the whole image, so they take no tiles")
    results = forward(requests)
    spans = {row: found for row, request in enumerate(requests) if (found := tiled_parts(request, tuned))}
    mergers = {row: TileMerger(results[row].predictions, width, height) for row in spans}
    step = max(at_once // len(requests), 1)
    for start in range(0, len(parts), step) if mergers else ():
        batch = parts[start : start + step]
        tiles = [Photo(photo.rgb[top:bottom, left:right]) for left, top, right, bottom in batch]
        of_tiles = forward([replace(requests[row], photo=tile) for tile in tiles for row in mergers])
        for (window, row), result in zip(product(batch, mergers), of_tiles, strict=True):
            mergers[row].add(window, within(result.predictions, spans[row]))
    for row, merger in mergers.items():
        merged = with_counts(requests[row], merger.merged(chooses_one))
        results[row] = replace(results[row], predictions=merged, tile=side)
    return results
