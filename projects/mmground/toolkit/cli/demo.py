"""`mmground demo`: a local page to try a model on."""

import argparse
import importlib.util
import os

from mmground.errors import GroundingError
from mmground.toolkit.cli.model_options import add_model_arguments, load_inferencer
from mmground.toolkit.cli.serve import listen
from mmground.utils.catalog import BUNDLED, DEFAULT_MODEL, REFERRING_MODEL

_BASELINES = [name for name in BUNDLED if name not in (DEFAULT_MODEL, REFERRING_MODEL)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The page is served on 127.0.0.1 only."
    parser.add_argument("--port", type=int, metavar="N", help="default: the first free one from 7860")
    parser.add_argument("--open", action="store_true", help="open the page in a browser")
    add_model_arguments(parser, default=None)


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("gradio") is None:
        raise GroundingError('the page needs Gradio, which the `demo` extra brings: pip install "gradio>=6"')
    if args.port is not None and not 0 < args.port < 65536:
        raise GroundingError(f"--port is a number from 1 to 65535, not {args.port}")
    if args.port is not None:
        listen("127.0.0.1", args.port).close()  # a busy port shows before the model is loaded
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

    from mmground.toolkit.serve.page import build_page, serve

    others = [] if args.model or args.weights else _BASELINES
    page = build_page(args.model or DEFAULT_MODEL, lambda model: load_inferencer(args, model, rounds=True), others)
    print(f"The page is at {serve(page, args.port, args.open)} (Ctrl+C stops it)", flush=True)
    page.block_thread()
    return 0
