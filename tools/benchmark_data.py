"""Measure scoring and loading on generated files. Each measurement runs in a process of its own (Linux).

python tools/benchmark_data.py score 5000 50000
python tools/benchmark_data.py load 1000000
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

WORDS = "a the two man woman dog child red blue small shirt ball street holds near on with runs sits hat".split()  # noqa: SIM905
DISTINCT_CAPTIONS = 1000  # larger files repeat them under new ids
Phrases = list[tuple[list[list[int]], list[list[float]]]]


def random_box(rng: random.Random) -> list[float]:
    x, y = rng.uniform(0, 300), rng.uniform(0, 200)
    return [round(value, 2) for value in (x, y, x + rng.uniform(20, 200), y + rng.uniform(20, 175))]


def captions(count: int) -> Iterator[tuple[int, str, list[list[int]], Phrases]]:
    """Like Flickr30k Entities: 14 words, three phrases, and 4.5 boxes on average."""
    rng = random.Random(0)
    for index in range(count):
        words = rng.choices(WORDS, k=14)
        starts = [sum(map(len, words[:n])) + n for n in range(len(words))]
        spans = [[start, start + len(word)] for start, word in zip(starts, words, strict=True)]
        phrases = [
            ([[spans[first][0], spans[first + 2][1]]], [random_box(rng) for _ in range(rng.randint(1, 2))])
            for first in (0, 5, 10)
        ]
        yield index, " ".join(words), spans, phrases


def prediction(rng: random.Random, words: list[list[int]], phrases: Phrases) -> dict[str, Any]:
    """One in five is near a true pair; the others are random boxes on random words."""
    spans, box = [rng.choice(words)], random_box(rng)
    if rng.random() < 0.2:
        spans, boxes = rng.choice(phrases)
        box = [value + rng.uniform(-9, 9) for value in rng.choice(boxes)]
    return {"box": box, "score": rng.random(), "spans": spans}


def write_repeated(file: TextIO, templates: list[str], count: int, separator: str) -> None:
    """Write `count` items from templates in turn, with @ID replaced by the item's number and @IMAGE by a fifth."""
    for index in range(count):
        item = templates[index % len(templates)].replace("@IMAGE", str(index // 5)).replace("@ID", str(index))
        file.write(separator * bool(index) + item)


def template(value: dict[str, Any]) -> str:
    return re.sub(r'"(\d?@ID|@IMAGE)"', r"\1", json.dumps(value))


def write_scoring_files(count: int, folder: Path) -> list[str]:
    rng = random.Random(1)
    lines: dict[str, list[str]] = {"data.jsonl": [], "predictions.jsonl": []}
    for _, text, words, phrases in captions(DISTINCT_CAPTIONS):
        listed = [{"spans": spans, "boxes": boxes} for spans, boxes in phrases]
        lines["data.jsonl"].append(template({"id": "@ID", "image": "@IMAGE.jpg", "text": text, "phrases": listed}))
        items = [prediction(rng, words, phrases) for _ in range(100)]
        lines["predictions.jsonl"].append(template({"id": "@ID", "predictions": items}))
    for name, templates in lines.items():
        with open(folder / name, "w") as file:
            write_repeated(file, templates, count, "\n")
    return [str(folder / name) for name in lines]


def write_mdetr_file(count: int, folder: Path) -> str:
    images, annotations = [], []
    for index, text, _, phrases in captions(DISTINCT_CAPTIONS):
        image = {"file_name": "@IMAGE.jpg", "height": "375", "width": "500", "id": "@ID", "caption": text}
        image |= {"dataset_name": "flickr", "tokens_negative": [[0, len(text)]], "sentence_id": index % 5}
        image |= {"original_img_id": "@IMAGE", "tokens_positive_eval": [spans for spans, _ in phrases]}
        images.append(template(image))
        own = []
        for number, (spans, (x1, y1, x2, y2)) in enumerate(((s, box) for s, boxes in phrases for box in boxes), 1):
            box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
            item = {"area": round(box[2] * box[3], 2), "iscrowd": 0, "image_id": "@ID", "category_id": 1}
            own.append(template(item | {"id": f"{number}@ID", "bbox": box, "tokens_positive": spans}))
        annotations.append(", ".join(own))
    with open(folder / "mdetr.json", "w") as file:
        for opening, templates in (('{"images": [', images), ('], "annotations": [', annotations)):
            file.write(opening)
            write_repeated(file, templates, count, ", ")
        file.write("]}")
    print(f"the file has {os.path.getsize(file.name) / 2**20:.0f} MiB", flush=True)
    return file.name


def measure(label: str, *arguments: str, quiet: bool = False) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL if quiet else None)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{label}: failed")
    cpu, wall = usage.ru_utime + usage.ru_stime, time.perf_counter() - start
    print(f"{label}: {cpu:.1f} s CPU, {wall:.1f} s wall, peak {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)


def private_mebibytes() -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024


def load_and_read_in_a_worker(path: str) -> None:
    from torch.utils.data import DataLoader

    import mmground.register  # noqa: F401
    from mmground.datasets import GroundingDataset

    dataset = GroundingDataset(ann_file=path, pipeline=[])
    loader = DataLoader(
        dataset, 10_000, num_workers=1, collate_fn=lambda _: private_mebibytes(), multiprocessing_context="fork"
    )
    private = list(loader)
    print(f"records: {dataset.data_bytes.nbytes / 2**20:.0f} MiB; a worker's private memory after its first and its")
    print(f"last batch of 10,000 samples: {private[0]:.0f} and {private[-1]:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("score", "load"))
    parser.add_argument("captions", type=int, nargs="*")
    parser.add_argument("--file", help="load this MDETR file in this process, instead of generating one")
    args = parser.parse_args()
    if args.file:
        load_and_read_in_a_worker(args.file)
    for count in args.captions:
        with tempfile.TemporaryDirectory() as folder:
            label = f"{args.job} {count:,} captions"
            if args.job == "score":
                measure(label, "-m", "mmground", "eval", *write_scoring_files(count, Path(folder)), quiet=True)
            else:
                measure(label, __file__, "load", "--file", write_mdetr_file(count, Path(folder)))


if __name__ == "__main__":
    main()
