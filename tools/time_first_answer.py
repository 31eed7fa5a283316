"""Time new processes from their start to a first answer, in turns: an export, its model, and transformers' OWL-ViT."""

import argparse
import subprocess
import sys
import time
from functools import partial

from mmground.benchmark.turns import ratios, spread, take_turns

OWL = """
import sys, torch
from PIL import Image
from transformers import OwlViTForObjectDetection, OwlViTProcessor
name, image = "google/owlvit-base-patch32", Image.open(sys.argv[1]).convert("RGB")
processor, model = OwlViTProcessor.from_pretrained(name), OwlViTForObjectDetection.from_pretrained(name)
with torch.no_grad():
    outputs = model(**processor(text=[[sys.argv[2]]], images=image, return_tensors="pt"))
print(processor.image_processor.post_process_object_detection(outputs, 0.1, [image.size[::-1]]))
"""


def seconds(*words: str) -> dict[str, float]:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], stdout=subprocess.DEVNULL, check=True)
    return {"time": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="anything that `mmground infer --model` takes")
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms the disk's cache (default: 3)")
    args = parser.parse_args()
    subjects = {"transformers": partial(seconds, "-c", OWL, args.image, "a cup")}
    for model in args.models:
        subjects[model] = partial(seconds, "-m", "mmground", "infer", args.image, "a cup", "--json", "--model", model)
    times = take_turns(subjects, args.rounds)
    for name, own in times.items():
        share = ratios(own["time"], times["transformers"]["time"])["median"]
        print(
            "{}: {median:.1f} s ({min:.1f} to {max:.1f}), {:.2f} of transformers'".format(
                name, share, **spread(own["time"])
            )
        )


if __name__ == "__main__":
    main()
