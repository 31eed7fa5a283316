"""`mmground convert`: a checkpoint of a paper's authors, as a config and weights."""

import argparse
import importlib
from pathlib import Path

DATASETS = ("refcoco", "refcoco+", "refcocog-google", "refcocog-umd", "referit", "flickr30k")
# What the authors' files and the papers call them.
_OTHER_NAMES = {
    "unc": "refcoco",
    "unc+": "refcoco+",
    "gref": "refcocog-google",
    "refcocog": "refcocog-google",
    "gref-umd": "refcocog-umd",
    "referitgame": "referit",
    "flickr": "flickr30k",
}


def _dataset(name: str) -> str:
    name = name.lower().replace("_", "-")
    return _OTHER_NAMES.get(name, name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paper", choices=["resc", "mdetr"], help="whose checkpoint it is")
    parser.add_argument("checkpoint", type=Path, help="the authors' file, such as ReSC_unc_model_best.pth.tar")
    parser.add_argument(
        "--dataset",
        type=_dataset,
        choices=DATASETS,
        help="what it was trained on (default: refcoco for ReSC, flickr30k for MDETR)",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets config.py and weights.pth")


def run(args: argparse.Namespace) -> int:
    if args.paper == "mdetr":
        dataset = args.dataset or "flickr30k"
        importlib.import_module("mdetr.convert").convert_file(args.checkpoint, dataset, args.out)
        print(f"MDETR with the test data of {dataset}: {args.out / 'config.py'}, {args.out / 'weights.pth'}")
        return 0
    dataset = args.dataset or DATASETS[0]
    conversion = importlib.import_module(f"{args.paper}.convert").convert_file(args.checkpoint, dataset, args.out)
    print(f"ReSC-{conversion.size.capitalize()} for {dataset}: {args.out / 'config.py'}, {args.out / 'weights.pth'}")
    print(f"{len(conversion.state)} keys used; {len(conversion.unused)} unused (YOLOv3 past the tap, BERT's pooler).")
    if args.dataset is None:
        print("No --dataset was given, so the anchors are refcoco's. Flickr30k weights need --dataset flickr30k.")
    return 0
