"""`mmground infer`: from a photograph and a sentence to boxes and a picture."""

import argparse
import json
import sys
import unicodedata
from pathlib import Path
from typing import Any

from mmground.cli.model_options import add_batch_size, add_model_arguments, load_inferencer, logs_on_stderr
from mmground.cli.summary import summarise
from mmground.errors import GroundingError
from mmground.runtime.queries import check_threshold, list_images, make_queries

DEFAULT_FOLDER = "outputs"


class _AddPhrase(argparse.Action):
    """--phrase starts a phrase, and --occurrence adds to the last one."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, *_: Any) -> None:  # type: ignore[override]
        if "--phrase" in self.option_strings:
            args.phrases = [*args.phrases, {"text": value}]
        elif args.phrases:
            args.phrases[-1]["occurrence"] = value
        else:
            parser.error("--occurrence follows the --phrase that it belongs to")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE", help="a photograph, or a folder of them")
    parser.add_argument("texts", metavar="TEXT", nargs="+", help="a sentence in quotes; several are answered in turn")
    phrase: dict[str, Any] = {"action": _AddPhrase, "dest": "phrases", "default": []}
    parser.add_argument("--phrase", **phrase, metavar="WORDS", help="ground these words of the text; may be repeated")
    parser.add_argument(
        "--occurrence", **phrase, type=int, metavar="N", help="where the last --phrase repeats: which one, from 1"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="T",
        help="leave out boxes that score lower (default: the model's own, and none with --json)",
    )
    parser.add_argument("--rounds", action="store_true", help="also draw ReSC's word weights and heat maps")
    parser.add_argument(
        "--out-dir", metavar="D", help=f"the folder for pictures (default: {DEFAULT_FOLDER}, and none with --json)"
    )
    parser.add_argument("--json", action="store_true", help="print the predictions format: a line for each text")
    add_batch_size(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check_threshold(args.threshold)
    images = list_images(args.image)
    texts = [args.texts] * len(images)
    for query in make_queries(images, texts, args.phrases):  # bad input shows before the model is loaded
        _ = query.photo.key
    out_dir = args.out_dir or (None if args.json and not args.rounds else DEFAULT_FOLDER)
    if out_dir is not None and Path(out_dir).exists() and not Path(out_dir).is_dir():
        raise GroundingError(f"{out_dir}: the folder for pictures is a file; choose another --out-dir")

    with logs_on_stderr():
        inferencer = load_inferencer(args, rounds=args.rounds, show_progress=len(images) > 1)
        results = inferencer(
            images, texts, args.phrases, threshold=args.threshold, batch_size=args.batch_size, out_dir=out_dir
        )
    threshold = inferencer.score_threshold if args.threshold is None else args.threshold
    for number, result in enumerate(results["predictions"]):
        if args.json:
            print(json.dumps(result))
        else:
            _say(f"{result['image']}: {result['text']}", *(f"  {line}" for line in summarise(result, threshold)))
        for files in (results["files"], results.get("rounds_files")):
            if files:
                _say(f"Wrote {files[number]}", to_stderr=args.json)
    return 0


def _say(*lines: str, to_stderr: bool = False) -> None:
    """Print with control characters spelt out. Joiners stay: emoji and some scripts need them."""
    stream = sys.stderr if to_stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        shown = "".join(ascii(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in line)
        print(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream)
