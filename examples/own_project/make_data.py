"""Write a toy data set in mmdet's ODVG format to data/toy: two squares a picture, and a caption that names both."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

folder, rng = Path("data/toy"), random.Random(0)
folder.mkdir(parents=True, exist_ok=True)
for split, count in (("train", 512), ("val", 32)):
    with open(folder / f"{split}.jsonl", "w", encoding="utf-8") as file:
        for number in range(count):
            image, regions = Image.new("RGB", (64, 64)), []
            colours = rng.sample(["red", "green", "blue", "yellow"], 2)
            caption = "a {} square and a {} square".format(*colours)
            for colour, left in zip(colours, rng.sample([0, 32], 2), strict=True):
                x, y, phrase = left + rng.randint(0, 12), rng.randint(0, 44), f"a {colour} square"
                ImageDraw.Draw(image).rectangle([x, y, x + 19, y + 19], colour)
                span = [caption.index(phrase), caption.index(phrase) + len(phrase)]
                regions.append(dict(bbox=[x, y, x + 20, y + 20], phrase=phrase, tokens_positive=[span]))
            image.save(folder / (name := f"{split}_{number}.png"))
            record = dict(filename=name, height=64, width=64, grounding=dict(caption=caption, regions=regions))
            print(json.dumps(record), file=file)
