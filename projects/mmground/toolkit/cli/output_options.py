"""The argument of every command that writes files, and the inputs that none may replace."""

import argparse
from collections.abc import Iterator

from mmground.formats import Records
from mmground.toolkit.cli.data_options import option_group
from mmground.utils.files import PathLike


def add_overwrite(parser: argparse.ArgumentParser, *other_names: str) -> None:
    meaning = "also replace files that this command did not write, or that were changed since"
    option_group(parser, "output").add_argument("--overwrite", *other_names, action="store_true", help=meaning)


def add_json(parser: argparse.ArgumentParser) -> None:
    option_group(parser, "output").add_argument("--json", action="store_true", help="print one JSON object")


def input_files(args: argparse.Namespace, records: Records) -> Iterator[PathLike | None]:
    """The annotations and images of a data set, and the files that the other arguments name."""
    yield from (vars(args).get(name) for name in ("data", "model", "referrer", "weights", "phrases", "predictions"))
    yield from vars(args).get("exclude_images") or ()
    yield records.source.path if records.source else None
    yield from {record["img_path"] for record in records}
