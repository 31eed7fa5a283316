"""Setting a user's text in lines. It is never parsed: `$` and `<b>` are characters like any other."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import regex
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

from mmground.spans import Span, words

_FIRST_FONT = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@dataclass
class Piece:
    """A word, or a part of one that is longer than a line, and its place."""

    span: Span
    text: str
    font: ImageFont.FreeTypeFont
    line: int
    left: float
    right: float


@cache
def _characters(path: str) -> frozenset[int]:
    try:
        face = FT2Font(path)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(face.get_charmap() if face.scalable else ())


@cache
def _system_fonts() -> list[str]:
    from matplotlib import font_manager  # slow, and most captions never need it

    fonts = [font for font in font_manager.fontManager.ttflist if "last" not in font.name.lower()]  # not Last Resort
    return [font.fname for font in sorted(fonts, key=lambda font: (font.style != "normal", font.weight != 400))]


@lru_cache(maxsize=4096)
def _font_path(character: str) -> str:
    if ord(character) in _characters(_FIRST_FONT):
        return _FIRST_FONT
    return next((path for path in _system_fonts() if ord(character) in _characters(path)), _FIRST_FONT)


@lru_cache(maxsize=64)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, or an installed font for a script that it lacks."""
    paths = (_font_path(character) for character in text if character.isprintable())
    return _font(next((path for path in paths if path != _FIRST_FONT), _FIRST_FONT), size)


def drawable(text: str) -> str:
    """The text on one line, with accents composed: fonts place those better than combining marks."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def shorten(text: str, size: int, width: float) -> str:
    """The text, ending in an ellipsis where it would be wider than `width`."""
    letters = regex.findall(r"\X", drawable(text))
    font = font_for(text, size)
    for count in range(min(len(letters), int(width) // 2), 0, -1):
        shown = "".join(letters[:count]) + ("…" if count < len(letters) else "")
        if font.getlength(shown) <= width:
            return shown
    return "…"


def _fitting_spans(text: str, size: int, width: float) -> Iterator[Span]:
    for start, end in words(text):
        if font_for(text[start:end], size).getlength(text[start:end]) <= width:
            yield start, end
        else:
            yield from (match.span() for match in regex.compile(r"\X").finditer(text, start, end))


def set_lines(text: str, size: int, width: float) -> list[Piece]:
    """Break a text into lines of at most `width` pixels. A text in a right-to-left script starts at the right."""
    space = font_for(" ", size).getlength(" ")
    pieces: list[Piece] = []
    line, left, last_end = 0, 0.0, 0
    for start, end in _fitting_spans(text, size, width):
        shown = drawable(text[start:end])
        font = font_for(shown, size)
        length = font.getlength(shown)
        left += space * (start - last_end)
        if left + length > width:
            line, left = line + bool(pieces), 0.0
        pieces.append(Piece((start, end), shown, font, line, left, left + length))
        left, last_end = left + length, end
    directions = (kind for kind in map(unicodedata.bidirectional, text) if kind in ("L", "R", "AL"))
    if next(directions, "L") == "L":
        return pieces
    return [replace(piece, left=width - piece.right, right=width - piece.left) for piece in pieces]
