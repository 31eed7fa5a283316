"""Write the colour table of dq-detr-open, which its model card describes.

python tools/make_colour_table.py data/everyday/train --out colours.safetensors
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from mmdet.datasets import CocoDataset
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

from mmground import GroundingInferencer
from mmground.toolkit.inference.requests import list_images
from mmground.toolkit.outputs import Output
from mmground.utils.images import read_rgb
from open_vocab.candidates import Matched, distinct_boxes
from open_vocab.colours import FINGERPRINT, box_means, fingerprint

COLOURS = ["black", "white", "gray", "grey", "red", "orange", "yellow", "green", "blue", "purple", "pink", "brown"]
COLOURS += ["beige", "tan", "silver", "maroon", "teal", "turquoise"]
NOUNS = ("shirt", "car", "cup", "bag", "dog", "chair", "object")
PHRASES = [f"{colour} {noun}" for colour in COLOURS for noun in NOUNS]
GARMENTS = ("shirt", "jacket", "pants", "shorts", "dress", "hat", "helmet", "shoe", "bag")
BOXES, LEAST_AREA, CROP_SIZE, RIDGE = 10, 0.002, 128, 300.0
# The regression alone leans on what is usual for a kind, and calls an orange bus blue. The detector's words do not.
OWN_WEIGHT = 2.0


def by_colour(vectors: Tensor) -> Tensor:
    """What each colour's word adds on average to the vectors of `PHRASES`."""
    return vectors.unflatten(0, (len(COLOURS), -1)).mean(1) - vectors.mean(0)


def crops(inferencer: Any, siglip: Any, folder: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """For each image: the detector's (BOXES, D) keys of its likeliest objects, and SigLIP's vectors of their crops."""
    names = inferencer.model.text_neck.vectors_of([*CocoDataset.METAINFO["classes"], *GARMENTS])
    for path in tqdm(list_images(folder), unit=" images"):
        pixels = inferencer.pipeline(read_rgb(path)).pixels
        _, keys, cells = (level.flatten(2).transpose(1, 2) for level in inferencer.model.backbone(pixels))
        logits = (keys @ names.T).amax(-1).masked_fill(cells[..., 2:].prod(-1) < LEAST_AREA, -1e4)
        *_, boxes = distinct_boxes(Matched(logits, cells := bbox_cxcywh_to_xyxy(cells)), BOXES, 6 * BOXES, 0.6)
        yield box_means(keys, cells, boxes)[0], siglip.encode_crops(pixels.expand(BOXES, -1, -1, -1), boxes[0])


def table(inferencer: Any, folder: Path) -> dict[str, Tensor]:
    """Each colour's probe: a ridge regression from the keys to SigLIP's logit, plus the detector's own vector."""
    siglip = inferencer.model.second_look.load()
    siglip.size = CROP_SIZE
    tokens = inferencer.model.tokenizer(PHRASES)
    texts = by_colour(siglip.encode_texts(tokens.ids, tokens.is_word))
    keys, vectors = map(torch.cat, zip(*crops(inferencer, siglip, folder), strict=True))
    keys, logits = keys.double(), (siglip.model.logit_scale.exp() * vectors @ texts.T).double()
    probes = torch.linalg.solve(keys.T @ keys + RIDGE * keys.var(0).mean() * torch.eye(keys.shape[1]), keys.T @ logits)
    probes = probes.T + OWN_WEIGHT * by_colour(inferencer.model.text_neck.vectors_of(PHRASES))
    named = {colour: probe.half().contiguous() for colour, probe in zip(COLOURS, probes, strict=True)}
    return named | {FINGERPRINT: fingerprint(inferencer.model.text_neck)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of photographs, which need no labels")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    output = Output.file(args.out, "colour-table", inputs=[args.images])
    inferencer = GroundingInferencer(device="cpu", cfg_options={"model.colour_table": None})
    with output.replacing() as path:
        path.write_bytes(save(table(inferencer, args.images)))


if __name__ == "__main__":
    main()
