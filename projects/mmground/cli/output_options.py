"""The argument of every command that writes files."""

import argparse


def add_overwrite(parser: argparse.ArgumentParser, *other_names: str) -> None:
    meaning = "also replace files that this command did not write, or that were changed since"
    parser.add_argument("--overwrite", *other_names, action="store_true", help=meaning)
