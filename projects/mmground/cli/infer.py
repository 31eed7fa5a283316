"""`mmground infer`: from a photograph and a sentence, or some classes, to boxes and a picture."""

import argparse
import json
import os
import sys
import unicodedata
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mmground.apis.base import picture_folder
from mmground.cli.model_options import (
    add_batch_size,
    add_classes,
    add_examples,
    add_model_arguments,
    add_threshold,
    asked_classes,
    given_examples,
    given_threshold,
    load_any_inferencer,
    logs_on_stderr,
)
from mmground.cli.output_options import add_overwrite
from mmground.cli.summary import report_bad_files, summarise
from mmground.errors import GroundingError
from mmground.runtime.queries import Photo, is_image_file, list_images, make_queries
from mmground.runtime.thresholds import check_threshold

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
    parser.add_argument("image", metavar="IMAGE", help="a photograph, or a folder of them; more may follow")
    parser.add_argument("texts", metavar="TEXT", nargs="*", help="a sentence in quotes; several are answered in turn")
    add_classes(parser)
    add_examples(parser)
    phrase: dict[str, Any] = {"action": _AddPhrase, "dest": "phrases", "default": []}
    parser.add_argument("--phrase", **phrase, metavar="WORDS", help="ground these words of the text; may be repeated")
    parser.add_argument(
        "--occurrence", **phrase, type=int, metavar="N", help="where the last --phrase repeats: which one, from 1"
    )
    add_threshold(parser, "leave out boxes that score lower (default: the model's own; 0 gives every box)")
    parser.add_argument("--rounds", action="store_true", help="also draw ReSC's word weights and heat maps")
    parser.add_argument(
        "--out-dir", metavar="D", help=f"the folder for pictures (default: {DEFAULT_FOLDER}, and none with --json)"
    )
    parser.add_argument("--json", action="store_true", help="print the predictions format: a line for each text")
    add_overwrite(parser)
    add_batch_size(parser)
    add_model_arguments(parser)


def _names_an_image(word: str, first: str) -> bool:
    """A text may well be the name of a folder, so a bare word counts as one only after another folder."""
    if os.path.isdir(word):
        return os.sep in word or os.path.isdir(first)
    return is_image_file(Path(word)) and (os.path.exists(word) or " " not in word)


def run(args: argparse.Namespace) -> int:
    threshold = given_threshold(args)
    needs_text = not args.classes and args.like is None
    last_text = len(args.texts) - 1 if needs_text and args.texts and os.path.isdir(args.texts[-1]) else None
    more = [word for row, word in enumerate(args.texts) if row != last_text and _names_an_image(word, args.image)]
    images = [image for source in (args.image, *more) for image in list_images(source)]
    words = [word for row, word in enumerate(args.texts) if row == last_text or word not in more]
    examples = given_examples(args)
    classes = asked_classes(args, examples) if args.classes or not words else None
    if not words and not classes:
        raise GroundingError("say what to find: give a TEXT in quotes after the images, --classes or --like")
    check_threshold(threshold, classes)
    queries = make_queries(images, [words] * len(images) if words else None, args.phrases, classes=classes)
    if len(images) == 1:
        _ = Photo(images[0]).key  # bad input shows before the model is loaded
    output = picture_folder(args.out_dir or (None if args.json and not args.rounds else DEFAULT_FOLDER), args.overwrite)

    results, answered = sys.stdout, 0
    faults: dict[str, None] = {}
    with logs_on_stderr():
        inferencer = load_any_inferencer(args, examples, rounds=args.rounds)
        queries = inferencer.checking(queries, output) if output else queries
        answers = inferencer.stream(queries, args.batch_size, lambda _, error: faults.setdefault(str(error)))
        total = len(images) * max(len(words), 1)
        for query, sample in tqdm(answers, total=total, unit=" texts", disable=len(images) == 1 or None):
            pictures = {} if output is None else inferencer.visualize(query, sample, threshold)
            result: Any = inferencer.postprocess(sample, threshold)
            heading = f"{result['image']}: {result['text'][:200] if classes else result['text']}"
            best = max(sample.pred_instances.scores.tolist(), default=None)
            lines = [heading, *(f"  {line}" for line in summarise(result, best))]
            _say([json.dumps(result)] if args.json else lines, results)
            written = [f"Wrote {inferencer.save(picture, output, query, kind)}" for kind, picture in pictures.items()]
            _say(written, sys.stderr if args.json else results)
            answered += 1
    if len(faults) == 1 and not answered:
        raise GroundingError(next(iter(faults)))
    return report_bad_files(list(faults))


def _say(lines: list[str], stream: Any) -> None:
    """Print at once, with control characters spelt out. Joiners stay: emoji and some scripts need them."""
    encoding = stream.encoding or "utf-8"
    for line in lines:
        shown = "".join(ascii(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in line)
        tqdm.write(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()
