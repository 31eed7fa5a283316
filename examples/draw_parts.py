"""Stand-ins for two weeks of photographs of parts on a bench, with the labels as they would be once corrected."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw


def draw_part(draw, name, x, y, size):
    if name == "screw":
        draw.rectangle([x - size, y - 6, x + size, y + 6], "goldenrod", "black")
        draw.rectangle([x - size, y - 16, x - size + 12, y + 16], "goldenrod", "black")
        return [x - size, y - 16, 2 * size, 32]
    draw.regular_polygon((x, y, size), 6 if name == "nut" else 40, fill="silver", outline="black")
    draw.ellipse([x - size / 2, y - size / 2, x + size / 2, y + size / 2], "darkslategray", "black")
    return [x - size, y - size, 2 * size, 2 * size]


def draw_week(week, names, count):
    rng, images, boxes = random.Random(week), [], []
    Path(week).mkdir()
    for number in range(count):
        image = Image.new("RGB", (480, 320), "darkslategray")
        for turn, place in enumerate(rng.sample(range(12), 6)):
            x, y = 60 + 120 * (place % 4) + rng.randint(-15, 15), 55 + 105 * (place // 4) + rng.randint(-10, 10)
            box = draw_part(ImageDraw.Draw(image), names[turn % len(names)], x, y, rng.randint(26, 38))
            boxes.append({"id": len(boxes), "image_id": number, "category_id": turn % len(names), "bbox": box})
        images.append({"id": number, "file_name": f"{week}/{week}_{number}.png"})
        image.save(images[-1]["file_name"])
    return {"images": images, "annotations": boxes, "categories": [{"id": n, "name": v} for n, v in enumerate(names)]}


if __name__ == "__main__":
    Path("week1.json").write_text(json.dumps(draw_week("week1", ["washer", "nut"], 4)))
    Path("week2.json").write_text(json.dumps(second := draw_week("week2", ["washer", "nut", "screw"], 4)))
    Path("week3.json").write_text(json.dumps(draw_week("week3", ["washer", "nut", "screw"], 2)))
    screw = {**second, "images": second["images"][:1], "categories": second["categories"][2:]}
    Path("one-screw.json").write_text(json.dumps({**screw, "annotations": second["annotations"][2:3]}))
