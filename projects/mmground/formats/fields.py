"""Typed values out of parsed files. A value of the wrong kind is an error that names the field."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mmground.errors import GroundingError
from mmground.formats.limits import MAX_CAPTION_CHARACTERS, MAX_COORDINATE, check_limit


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put the name of a place before the errors of a block."""
    try:
        yield
    except GroundingError as error:
        raise GroundingError(f"{where}: {error}") from None


def wrong(name: str, expected: str, value: Any) -> GroundingError:
    return GroundingError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def required(parent: Any, key: str) -> Any:
    if not isinstance(parent, dict):
        raise wrong("the entry", f'an object with "{key}"', parent)
    if parent.get(key) is None:
        raise GroundingError(f'"{key}" is missing; the keys are {", ".join(map(str, list(parent)[:12])) or "none"}')
    return parent[key]


def as_object(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise wrong(name, "an object", value)
    return value


def as_list(value: Any, name: str) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        raise wrong(name, "a list", value)
    return value


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise wrong(name, "text without NUL characters" if isinstance(value, str) else "text", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise wrong(name, "valid Unicode", value) from None
    return value


def as_name(value: Any, name: str) -> str:
    """A class's name, without the space around it. It may be written as a number."""
    return id_key(value) if type(value) in (int, float) else as_text(value, name).strip()


def as_caption(value: Any, name: str) -> str:
    check_limit(len(as_text(value, name)), MAX_CAPTION_CHARACTERS, "characters in a caption")
    return value


def as_id(value: Any, name: str) -> int | str:
    if type(value) is float and value.is_integer():
        return int(value)
    if type(value) not in (int, str):
        raise wrong(name, "text or a whole number", value)
    return value


def id_key(value: Any) -> str:
    """One spelling for 7, 7.0 and "7"."""
    return str(int(value) if type(value) is float and value.is_integer() else value)


def as_number(value: Any, name: str) -> float:
    """A finite number, which may be written as a string."""
    try:
        if value is not True and value is not False and abs(number := float(value)) <= MAX_COORDINATE:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise wrong(name, f"a finite number within ±{MAX_COORDINATE:.0e} (no NaN)", value)


def as_integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not (number := as_number(value, name)).is_integer():
        raise wrong(name, "a whole number", value)
    return int(number)


def as_flag(value: Any, name: str) -> bool:
    """True or false, which may be written as a number or as text. Nothing means false."""
    word = str(value).strip().lower()
    if word not in ("true", "1", "1.0", "yes", "false", "0", "0.0", "no", "none", ""):
        raise wrong(name, "true or false", value)
    return word in ("true", "1", "1.0", "yes")


def as_size(value: Any, name: str) -> int | None:
    """A width or a height, or None where the file gives none."""
    if value is None:
        return None
    if (size := as_integer(value, name)) <= 0:
        raise wrong(name, "above 0", value)
    return size


def as_box(value: Any, name: str, xywh: bool = False) -> list[float]:
    """An xyxy box."""
    if not isinstance(value, (list, tuple)) or len(value) != 4:
        raise wrong(name, f"four numbers [{'x, y, width, height' if xywh else 'x1, y1, x2, y2'}]", value)
    x, y, third, fourth = [
        number
        if type(number) is float and abs(number) <= MAX_COORDINATE
        else as_number(number, f"each number of {name}")
        for number in value
    ]
    return [x, y, x + third, y + fourth] if xywh else [x, y, third, fourth]


def as_spans(value: Any, name: str) -> list[list[int]]:
    for span in as_list(value, name):
        if not isinstance(span, (list, tuple)) or len(span) != 2:
            raise wrong(name, "a list of [start, end] pairs, such as [[0, 8]]", value)
    return [[as_integer(start, name), as_integer(end, name)] for start, end in value]
