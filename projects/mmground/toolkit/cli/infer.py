"""`mmground infer`: from a photograph or a video and a sentence, or some classes, to boxes and a picture."""

import argparse
import json
import os
import sys
import unicodedata
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mmground.errors import GroundingError, counted, warn
from mmground.pictures.videos import frame_count, is_video, kind_of
from mmground.toolkit.cli import cold_start_cache, model_options
from mmground.toolkit.cli.data_options import option_group
from mmground.toolkit.cli.model_options import load_any_inferencer, logs_on_stderr
from mmground.toolkit.cli.output_options import add_overwrite
from mmground.toolkit.cli.summary import count_lines, report_bad_files, summarise
from mmground.toolkit.inference.counts import Counts
from mmground.toolkit.inference.frames import frame_order
from mmground.toolkit.inference.gallery import CROPS, Gallery
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.inference.requests import Photo, is_image_file, left_out, list_images, make_requests
from mmground.toolkit.inference.thresholds import check_threshold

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
    parser.add_argument("image", metavar="IMAGE", help="a photograph, a folder of them, or a video; more may follow")
    parser.add_argument("texts", metavar="TEXT", nargs="*", help="a sentence in quotes; several run in turn")
    model_options.add_classes(parser)
    model_options.add_examples(parser)
    phrase: dict[str, Any] = {"action": _AddPhrase, "dest": "phrases", "default": []}
    parser.add_argument("--phrase", **phrase, metavar="WORDS", help="ground these words of the text; may be repeated")
    parser.add_argument(
        "--occurrence", **phrase, type=int, metavar="N", help="where the last --phrase repeats: which one, from 1"
    )
    model_options.add_threshold(
        parser, "leave out boxes that score lower (default: the model's own; 0 gives every box)"
    )
    output = option_group(parser, "output")
    output.add_argument("--rounds", action="store_true", help="also draw ReSC's word weights and heat maps")
    output.add_argument(
        "--out-dir", metavar="D", help=f"the folder for pictures (default: {DEFAULT_FOLDER}, and none with --json)"
    )
    output.add_argument(
        "--crops", action="store_true", help=f"also write each object to D/{CROPS}, cut out by its mask"
    )
    output.add_argument("--json", action="store_true", help="print the predictions format: a line for each text")
    model_options.add_steps(parser)
    model_options.add_candidates(parser)
    add_overwrite(parser)
    model_options.add_batch_size(parser)
    model_options.add_model_arguments(parser)


def _is_named_as_media(word: str) -> bool:
    return is_image_file(Path(word)) or is_video(word)


def _paths_and_texts(words: list[str], needs_text: bool) -> tuple[list[str], list[str]]:
    """An existing file is never a text, nor is a single word that ends as an image's or a video's name does.

    A text may well be the name of a folder. So a bare word is a folder only where the first word is one or a file
    follows, and never where it is the last word and a text is needed.
    """
    files = [row for row, word in enumerate(words) if os.path.lexists(word) and not os.path.isdir(word)]
    paths, texts, last_file = words[:1], list[str](), max(files, default=0)
    for row, word in enumerate(words[1:], 1):
        if os.path.isdir(word):
            is_last_text = needs_text and row == len(words) - 1
            is_path = (os.sep in word or os.path.isdir(words[0]) or row < last_file) and not is_last_text
        else:
            is_path = os.path.lexists(word) or (" " not in word and _is_named_as_media(word))
        (paths if is_path else texts).append(word)
    return paths, texts


def _images(paths: list[str]) -> list[Any]:
    """The images and videos of the paths. Other files beside them, as `folder/*` gives, are named and left out."""
    others = dict.fromkeys(
        path for path in paths if os.path.isfile(path) and not (_is_named_as_media(path) or kind_of(path))
    )
    if others.keys() == set(paths):
        return paths[:1]  # reading it tells why it is no image
    if others:
        warn(left_out(list(others)))
    return [image for path in paths if path not in others for image in list_images(path)]


def run(args: argparse.Namespace) -> int:
    threshold, steps = model_options.given_threshold(args), model_options.given_steps(args)
    paths, words = _paths_and_texts([args.image, *args.texts], not args.classes and args.like is None)
    images = sorted(_images(paths), key=frame_order) if steps.track or steps.every > 1 else _images(paths)
    examples = model_options.given_examples(args)
    classes = model_options.requested_classes(args, examples) if args.classes or not words else None
    if not words and not classes:
        raise GroundingError("say what to find: give a TEXT in quotes after the images, --classes or --like")
    check_threshold(threshold, classes)
    requests = make_requests(images, [words] * len(images) if words else None, args.phrases, classes=classes)
    requests = map(model_options.given_candidates(args), requests)
    if len(images) == 1:  # bad input shows before the model is loaded
        _ = frame_count(Path(images[0])) if is_video(images[0]) else Photo(images[0]).key
    folder = args.out_dir or (None if args.json and not (args.rounds or args.crops) else DEFAULT_FOLDER)

    is_little = (
        len(images) == 1 and not is_video(images[0]) and len(words) <= args.batch_size and steps == PostProcessing()
    )
    starts_quickly = is_little and not (examples or args.rounds or args.candidates) and cold_start_cache.suits(args)

    stdout, notes = sys.stdout, sys.stderr if args.json else sys.stdout
    faults: dict[str, None] = {}
    counts, videos, crops = Counts(), dict[Path, None](), set[Path]()
    with logs_on_stderr(), Gallery(folder, args.overwrite) if folder else nullcontext() as gallery:
        load_model = partial(load_any_inferencer, args, examples, is_little, rounds=args.rounds)
        exported = cold_start_cache.load(load_model) if starts_quickly else None
        inferencer = exported or load_model()
        results = inferencer.run(
            requests, steps, threshold, args.batch_size, lambda _, error: faults.setdefault(str(error)), gallery
        )
        total = None if any(map(is_video, images)) or steps.every > 1 else len(images) * max(len(words), 1)
        for result in tqdm(results, total=total, unit=" texts", disable=(total and len(images) == 1) or None):
            request, pictures = result.request, inferencer.visualize(result) if gallery else {}
            counts.add_result(result)
            _say([json.dumps(result.to_dict())] if args.json else [] if request.clip else summarise(result), stdout)
            if gallery:
                written = [gallery.add(request, picture, kind) for kind, picture in pictures.items()]
                videos |= dict.fromkeys(written if request.clip else ())
                _say([f"Wrote {path}" for path in written if not request.clip], notes)
                crops.update(gallery.add_crops(result) if args.crops else ())
    if len(faults) == 1 and not counts:
        raise GroundingError(next(iter(faults)))
    _say([f"Wrote {path}" for path in videos], notes)
    _say([f"Wrote {counted(len(crops), 'crop')} to {Path(folder, CROPS)}"] if crops and folder else [], notes)
    _say(count_lines(counts, steps, inferencer.tile if classes else 0), notes)
    if starts_quickly and not exported:
        with logs_on_stderr():
            cold_start_cache.prepare(inferencer)
    return report_bad_files(list(faults))


def _say(lines: list[str], stream: Any) -> None:
    """Print at once, with control characters spelt out. Joiners stay: emoji and some scripts need them."""
    encoding = stream.encoding or "utf-8"
    for line in lines:
        shown = "".join(ascii(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in line)
        tqdm.write(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()
