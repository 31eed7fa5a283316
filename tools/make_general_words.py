"""Write the hypernym table of dq-detr-open, which its model card describes.

python tools/make_general_words.py data/everyday/instances_train.json --out general_words.safetensors
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

from mmground import GroundingInferencer
from mmground.formats import read_records
from mmground.formats.class_data import names_of
from mmground.toolkit.outputs import Output
from mmground.utils.images import read_rgb

KINDS = {
    "person, persons, people, human, humans, human being": "man, woman, child, baby",
    "animal, animals": "dog, cat, bird, horse, cow, sheep, goat, pig, elephant, giraffe, zebra, bear, lion, tiger, "
    "monkey, deer, rabbit, squirrel, fox, duck, chicken, fish, turtle, lizard",
    "pet, pets": "dog, cat, rabbit, hamster, parrot",
    "vehicle, vehicles": "car, truck, van, bus, train, motorcycle, scooter, bicycle, boat, airplane, tractor",
    "furniture": "chair, couch, bed, table, dining table, desk, bench, stool, cabinet, bookcase, wardrobe",
    "fruit, fruits": "apple, banana, orange, lemon, strawberry, grape, pear, pineapple, watermelon, peach",
    "vegetable, vegetables": "broccoli, carrot, tomato, potato, onion, bell pepper, cucumber, lettuce, cabbage",
    "food": "pizza, sandwich, hamburger, hot dog, cake, donut, bread, cookie, salad, meat, pasta, rice, egg, cheese, "
    "french fries, apple, banana, orange, broccoli, carrot, tomato",
    "appliance, appliances": "refrigerator, oven, stove, microwave, toaster, dishwasher, washing machine, blender",
    "utensil, utensils, cutlery": "fork, knife, spoon, chopsticks, spatula",
    "tool, tools": "hammer, screwdriver, wrench, pliers, saw, drill, shovel, scissors",
}
# The best of many words is often high by chance. With this, "dog" also beats "animal" where both are classes.
KIND_OFFSET = -0.25
PERSON_OFFSET, PERSON_KIND_OFFSET = -0.1, -1.0
RIDGE, NEWTON_STEPS, LEAST_LOGIT = 1000.0, 12, -8.0


def seen(inferencer: Any, data: Path) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each image: its cells' (S, D) keys and (S, 4) boxes, and the boxes of its people, all as fractions."""
    for record in tqdm(read_records(data), unit=" images"):
        rgb, names = read_rgb(record["img_path"]), names_of(record)
        _, keys, boxes = (part[0].flatten(1).T for part in inferencer.model.backbone(inferencer.pipeline(rgb).pixels))
        people = torch.tensor([item["bbox"] for item in record["instances"] if names[item["bbox_label"]] == "person"])
        yield keys, bbox_cxcywh_to_xyxy(boxes), people.reshape(-1, 4) / torch.tensor(rgb.shape[1::-1] * 2)


def fit_person(images: Iterable[tuple[Tensor, Tensor, Tensor]], start: Tensor, scale: float, shift: float) -> Tensor:
    """Ridge logistic regression from the vector `start`: each person's likeliest cell against those beside people."""
    rows, labels = [], []
    for keys, boxes, people in images:
        overlaps, owners = bbox_overlaps(boxes, torch.cat([people, torch.zeros(1, 4)]), eps=1e-12).max(1)
        logits, is_best = keys @ start, torch.zeros_like(owners, dtype=torch.bool)
        for person in owners[overlaps >= 0.5].unique():
            is_best[logits.masked_fill((owners != person) | (overlaps < 0.5), -torch.inf).argmax()] = True
        counts = is_best | ((overlaps < 0.45) & (logits > LEAST_LOGIT))
        rows.append(keys[counts])
        labels.append(is_best[counts])
    keys, truth, vector = torch.cat(rows), torch.cat(labels).float(), start.clone()
    for step in range(NEWTON_STEPS):
        scores = (scale * keys @ vector + shift).sigmoid()
        slope = scale * (scores - truth) @ keys + RIDGE * (vector - start)
        curvature = scale**2 * (keys.T * scores * (1 - scores)) @ keys + RIDGE * torch.eye(len(start))
        vector -= torch.linalg.solve(curvature, slope) * (0.5 if step < 4 else 1)
    return vector


def table(model: Any, images: Iterable[tuple[Tensor, Tensor, Tensor]]) -> dict[str, Tensor]:
    """The buffers of `Hypernyms`."""
    spellings = [names.split(", ") for names in KINDS]
    kinds = [[names[0], *group.split(", ")] for names, group in zip(spellings, KINDS.values(), strict=True)]
    words, encode = list(dict.fromkeys(word for group in kinds for word in group)), model.text_neck.vectors_of
    vectors, most = encode(words, True), max(map(len, kinds))
    vectors[0] = fit_person(images, encode(["human"], True)[0], model.encoder.scale, model.encoder.shift)
    rows = torch.tensor([[words.index(word) for word in group + group[-1:] * (most - len(group))] for group in kinds])
    offsets = torch.full(rows.shape, KIND_OFFSET)
    offsets[0], offsets[0, 0] = PERSON_KIND_OFFSET, PERSON_OFFSET
    every = [name for names in spellings for name in names]
    return {
        "spellings": torch.stack([encode(every, True), encode(every)]).half(),
        "words": torch.tensor([row for row, names in enumerate(spellings) for _ in names]),
        "vectors": vectors.half(),
        "kinds": rows,
        "offsets": offsets,
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help='photographs that are labelled for the class "person"')
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    output, inferencer = Output.file(args.out, "general-words", inputs=[args.data]), GroundingInferencer(device="cpu")
    with output.replacing() as path:
        path.write_bytes(save(table(inferencer.model, seen(inferencer, args.data))))


if __name__ == "__main__":
    main()
