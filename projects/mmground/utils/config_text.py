"""A config as the text of one file of plain values, which is read without being run."""

import ast
import keyword
from collections.abc import Mapping
from typing import Any

from mmground.errors import GroundingError

OWN_FOLDER = "{{fileDirname}}/"  # mmengine's name for the folder of a config
_WIDTH = 120


class OwnFile(str):
    """A path that starts with `OWN_FOLDER`. Any other text is written so that mmengine fills nothing into it."""


def config_text(settings: Mapping[str, Any]) -> str:
    """mmengine's own dump leaves the quotes in a key, and the double braces in a text, unescaped."""
    return "".join(f"{_source(f'{name} = ', value, '')}\n" for name, value in settings.items())


def _source(before: str, value: Any, indent: str | None) -> str:
    """`before`, then the value. With an `indent`, one that is too long for a line gets a line for each item."""
    if isinstance(value, str):
        return before + (repr(str(value)) if isinstance(value, OwnFile) else repr(value).replace("{{", r"\x7b\x7b"))
    if isinstance(value, Mapping) and all(map(_is_name, value)):
        start, end, items = "dict(", ")", [(f"{key}=", item) for key, item in value.items()]
    elif isinstance(value, Mapping):
        start, end, items = "{", "}", [(f"{_source('', key, None)}: ", item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        start, end = ("[", "]") if isinstance(value, list) else ("(", ")")
        items = [("", item) for item in value]
    else:
        return before + repr(value)
    comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
    line = f"{before}{start}{', '.join(_source(*item, None) for item in items)}{comma}{end}"
    if indent is None or len(indent + line) < _WIDTH:
        return line
    inner = f"{indent}    "
    lines = "".join(f"{inner}{_source(*item, inner)},\n" for item in items)
    return f"{before}{start}\n{lines}{indent}{end}"


def _is_name(key: object) -> bool:
    """Python would change a name with other letters than ASCII's into its normal form."""
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not keyword.iskeyword(key)


def plain_config(source: str | bytes, name: object) -> dict[str, Any]:
    """The settings in the text of a dumped config."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "dict":
            return dict(*map(value, node.args), **{str(item.arg): value(item.value) for item in node.keywords})
        if isinstance(node, ast.Dict):
            return dict(zip(map(value, node.keys), map(value, node.values), strict=True))
        if isinstance(node, (ast.List, ast.Tuple)):
            return (list if isinstance(node, ast.List) else tuple)(map(value, node.elts))
        return ast.literal_eval(node)

    try:
        lines: Any = ast.parse(source).body
        return {line.targets[0].id: value(line.value) for line in lines}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise GroundingError(f"{name}: this config may only give names plain values: {error}") from None
