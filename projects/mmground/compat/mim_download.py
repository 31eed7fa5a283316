"""Fault: `mim download` crashes on a model whose weights have no web address, and none of ours has one.

Remedy: for our package, write the config and say where the weights are.
"""

import functools
from pathlib import Path
from typing import Any

import click

from mmground.compat.mmdet_tools import wrapping
from mmground.errors import GroundingError
from mmground.utils.catalog import BUNDLED, config_path


def _write_configs(original: Any, package: str, configs: list[str], dest_root: str, *args: Any) -> Any:
    if package != "mmground":
        return original(package, configs, dest_root, *args)
    from mmengine.config import Config

    try:
        paths = list(map(config_path, configs))
    except GroundingError as error:
        raise click.UsageError(str(error)) from None
    bundled = {config_path(model): f"its weights are bundled: give {model} as the checkpoint" for model in BUNDLED}
    Path(dest_root).mkdir(parents=True, exist_ok=True)
    for path in paths:
        Config.fromfile(path, import_custom_modules=False).dump(target := str(Path(dest_root, path.name)))
        click.echo(f"Wrote {target}; {bundled.get(path, 'it has no released weights')}.")
    return []


def install(cli: Any) -> None:
    """mim runs a command's file anew, so the remedy goes into the namespace of each such run."""

    @wrapping(cli.MIM, "get_command")
    def get_command(original: Any, self: Any, ctx: Any, name: str) -> Any:
        command = original(self, ctx, name)
        if name == "download":
            names = command.callback.__globals__
            names["_download_configs"] = functools.partial(_write_configs, names["_download_configs"])
        return command
