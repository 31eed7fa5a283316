"""`mmground benchmark`: latency, throughput and peak memory, each fast path in turns with the plain model."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from mmground.errors import GroundingError
from mmground.toolkit.benchmark import parts
from mmground.toolkit.benchmark.report import LINES, data_lines
from mmground.toolkit.benchmark.workload import Job
from mmground.toolkit.cli.data_options import printable, read_noting
from mmground.toolkit.cli.model_options import add_batch_size, add_model_arguments, parse_cfg_options, positive_integer
from mmground.toolkit.model_zoo.folders import is_export, is_model_folder
from mmground.utils.catalog import resolve_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without --data the samples are made up. A config without --weights gets random ones."
    add_model_arguments(parser, without="--fast")
    parser.add_argument(
        "--parts", nargs="+", choices=LINES, help="what to measure (default: all but steps, or none with --data)"
    )
    parser.add_argument("--data", type=Path, help="time and score one pass over this, with and without --fast")
    parser.add_argument("--split", help="the split of --data")
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers' Grounding DINO and OWL-ViT")
    peer = "also time the forward call of this model with fixed input sizes, such as an exported YOLO-World"
    parser.add_argument("--onnx-peer", type=Path, metavar="FILE", help=peer)
    counts = {
        "--rounds": (5, "timed turns of each path, after one that warms up"),
        "--images": (8, "images in a turn that measures throughput"),
        "--words": (10, "words in a text"),
        "--class-count": (3, "names in the class list"),
        "--cmap-samples": (1000, "samples to score, with 100 boxes each"),
    }
    for flag, (default, meaning) in counts.items():
        meaning = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=positive_integer, default=default, metavar="N", help=meaning)
    add_batch_size(parser)
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")


def _has_weights(args: argparse.Namespace, takes_export: bool = False) -> bool:
    return (takes_export and is_export(args.model)) or bool(resolve_model(args.model, args.weights)[1])


def _usual_parts(args: argparse.Namespace) -> list[str]:
    """`infer` takes no random weights, the steps need extras, and a model folder may hold no recipe."""
    suits = {"start": _has_weights(args), "steps": False, "training": not is_model_folder(args.model)}
    return [part for part in LINES if suits.get(part, True)]


def run(args: argparse.Namespace) -> int:
    results: dict[str, Any] = {"rounds": args.rounds}
    heading = f"Medians of {args.rounds} rounds, with the least and the greatest"
    records = args.data and read_noting(args.data, args.split)
    chosen = [*(args.parts or (() if args.data else _usual_parts(args))), *["data"] * bool(args.data)]
    if args.onnx_peer and not ("inference" in chosen and args.onnx_peer.is_file()):
        raise GroundingError(f"{args.onnx_peer}: --onnx-peer names an ONNX file, for the part `inference`")
    if set(chosen) != {"cmap"}:
        has_weights = _has_weights(args, set(chosen) <= {"start", "cmap"})  # a wrong path shows before the slow imports
        weights = args.weights or ("bundled" if has_weights else "random")
        results |= {"model": args.model, "weights": weights, "words": args.words, "batch_size": args.batch_size}
        heading += f"; {args.model} with {weights} weights, texts of {args.words} words"
    options = parse_cfg_options(args.cfg_options) if args.cfg_options else {}
    if not args.json and chosen != ["data"]:
        print(printable(heading), flush=True)
    with tempfile.TemporaryDirectory(prefix="mmground-benchmark-") as folder:
        job = Job(
            args.model,
            Path(folder),
            args.weights,
            args.device,
            options,
            args.batch_size,
            args.images,
            args.words,
            records,
            args.trust,
            args.size,
            args.class_count,
        )
        measure = {
            "inference": lambda: parts.inference(job, args.rounds, not args.no_peer, args.onnx_peer),
            "start": lambda: parts.start(job, args.rounds, not args.no_peer),
            "steps": lambda: parts.steps(job, args.rounds),
            "training": lambda: parts.training(job, args.rounds),
            "cmap": lambda: parts.cmap(args.cmap_samples, args.rounds),
            "data": lambda: parts.data(job),
        }
        for part in dict.fromkeys(chosen):
            results[part] = measure[part]()
            if not args.json:
                print("", *LINES.get(part, data_lines)(results[part]), sep="\n", flush=True)
    if args.json:
        print(json.dumps(results))
    return 0
