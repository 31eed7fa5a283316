"""`mmground split`: divide a data set by image into files of the project's format."""

import argparse
from pathlib import Path

from mmground.errors import counted
from mmground.toolkit.cli.data_options import add_source_arguments, image_folders, option_group, printable, read_noting
from mmground.toolkit.cli.output_options import add_overwrite
from mmground.toolkit.labeling.splitting import assign_splits, write_splits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each class gets its share in each split. When DATA has grown, the images in --out-dir keep theirs."
    add_source_arguments(parser)
    output = option_group(parser, "output")
    output.add_argument("--out-dir", type=Path, required=True, help="receives train.jsonl, val.jsonl and test.jsonl")
    parser.add_argument("--val", type=float, default=0.2, help="the share of the images in val (default: 0.2)")
    parser.add_argument("--test", type=float, default=0.0, help="the share of the images in test (default: none)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same split (default: 0)")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    records = read_noting(args.data, args.split, image_folders(args))
    shares = {"val": args.val, "test": args.test}
    splits = assign_splits(records, shares, args.seed, args.out_dir)
    written = write_splits(records, splits, args.out_dir, args.overwrite)
    for name, path in written.items():
        images = {image for image, split in zip(records.image_numbers.tolist(), splits, strict=True) if split == name}
        print(printable(f"{path}: {counted(splits.count(name), 'sample')} of {counted(len(images), 'image')}"))
    return 0
