import argparse
import importlib

import pytest

from mmground.toolkit.cli import COMMANDS

# These read only data, or load a model on the CPU to write its files.
RUN_NO_MODEL = {
    "check-data",
    "browse",
    "split",
    "anchors",
    "configs",
    "doctor",
    "convert",
    "pack",
    "export",
    "download",
}


def options_of(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"mmground.toolkit.cli.{command.replace('-', '_')}").add_arguments(parser)
    return parser.format_help().split()


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - RUN_NO_MODEL))
def test_every_command_that_runs_a_model_takes_a_device(command):
    options = options_of(command)
    assert "--device" in options or (command == "eval" and "--model" not in options)
