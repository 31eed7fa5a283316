"""`mmground convert`: a checkpoint of a paper's authors, as a config and weights."""

import argparse
import importlib
from pathlib import Path

from mmground.errors import GroundingError
from mmground.toolkit.cli.output_options import add_overwrite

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
        help="what it was trained on, which ReSC needs; for MDETR, the config's test data (default: flickr30k)",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets config.py and weights.pth")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    if args.paper == "resc" and args.dataset is None:
        raise GroundingError(
            "ReSC's boxes depend on the anchors of its data set, which the checkpoint does not name; "
            f"give --dataset, one of {', '.join(DATASETS)}"
        )
    dataset, files = args.dataset or "flickr30k", f"{args.out / 'config.py'}, {args.out / 'weights.pth'}"
    converter = importlib.import_module(f"{args.paper}.convert")
    conversion = converter.convert_file(args.checkpoint, dataset, args.out, args.overwrite)
    if args.paper == "mdetr":
        print(f"MDETR with the test data of {dataset}: {files}")
    else:
        print(f"ReSC-{conversion.size.capitalize()} for {dataset}: {files}")
        print(
            f"{len(conversion.state)} keys used; {len(conversion.unused)} unused (YOLOv3 past the tap, BERT's pooler)."
        )
    return 0
