"""`mmground anchors`: ReSC's anchors for a data set, by k-means."""

import argparse
import importlib
import json
from pathlib import Path

from mmground.errors import GroundingError, counted
from mmground.formats.fields import located
from mmground.toolkit.cli.data_options import read_noting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help="an annotation file or folder, in any supported format")
    parser.add_argument("--split", help="which split to read, where DATA has several")
    parser.add_argument("--images", type=Path, help="the image folder; read only where the file gives no sizes")
    parser.add_argument("--count", type=int, default=9, help="how many anchors (default: 9)")
    parser.add_argument("--squeeze", action="store_true", help="the pipeline squeezes images, with no letterbox")
    parser.add_argument("--seed", type=int, default=0, help="the seed of k-means (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.seed < 0:
        raise GroundingError(f"--seed must not be negative, as {args.seed} is")
    records = read_noting(args.data, args.split, args.images)
    fitting = importlib.import_module("resc.anchors")
    sizes = fitting.phrase_sizes(records, keep_ratio=not args.squeeze)
    with located(str(args.data)):
        anchors = fitting.fit_anchors(sizes, args.count, args.seed).round(1).clip(min=0.1)
    mean_iou = float(fitting.best_ious(sizes, anchors)[0].mean())
    pairs, side = [tuple(anchor) for anchor in anchors.tolist()], fitting.REFERENCE_SIZE
    if args.json:
        print(json.dumps({"anchors": pairs, "reference_size": side, "mean_iou": mean_iou, "phrases": len(sizes)}))
    else:
        print(f"# Fitted to {counted(len(sizes), 'phrase')}; the mean IoU with the nearest anchor is {mean_iou:.3f}.")
        print(f"model = dict(bbox_head=dict(boxes=dict(anchors={pairs}, reference_size={side})))")
    return 0
