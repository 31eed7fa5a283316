"""An image with boxes, and its caption beneath. A phrase and its boxes share a colour."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from mmground.formats import rle
from mmground.spans import Phrase, Span, phrase_text, snap_to_words
from mmground.visualization.text_rendering import font_for, set_lines, shorten

Colour = tuple[int, int, int]
Rectangle = tuple[float, float, float, float]

DEFAULT_THRESHOLD = 0.3  # where no config gives a `score_threshold`
INK: Colour = (20, 20, 20)
GREY: Colour = (105, 105, 105)
MARGIN = 12
_SHORTEST, _LONGEST = 512, 1280  # an image's long side is brought into this range
_NARROWEST = 320
_MASK_OPACITY = 115
_SMALLEST_TAG, _MOST_TAGGED = 13, 0.25  # a font's size, and a share of the image
# Light enough to carry dark text, and far apart where they follow each other.
PALETTE: tuple[Colour, ...] = (
    *((255, 196, 0), (64, 196, 255), (255, 110, 160), (90, 225, 120), (190, 150, 255)),
    *((255, 140, 70), (0, 225, 205), (215, 235, 70), (235, 130, 245), (210, 180, 140)),
)


@dataclass
class Finding:
    """A box of a phrase, in the image's pixels. Without a box, only the caption shows the phrase."""

    spans: Phrase
    box: Sequence[float] | None = None
    score: float | None = None
    is_ignored: bool = False  # a crowd, or another box that training and scoring leave out
    mask: rle.Rle | None = None
    track_id: int | None = None  # a track has a colour of its own


@dataclass
class Panel:
    """What is drawn on one copy of the image. Where boxes overlap, the first is on top."""

    findings: Sequence[Finding]
    title: str = ""


def prediction_panel(findings: Sequence[Finding], scores: Sequence[float], threshold: float, title: str = "") -> Panel:
    """A panel that says why, when it has no box. `scores` are those of all predictions."""
    if not findings:
        title = f"No box reaches {threshold:g}" + (f"; the best score is {max(scores):.2f}" if scores else "")
    return Panel(findings, title)


def colour_of(index: int) -> Colour:
    if index < len(PALETTE):
        return PALETTE[index]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.4 + index % 3 / 10, 1))
    return red, green, blue


def draw_panels(rgb: np.ndarray, text: str, panels: Sequence[Panel]) -> np.ndarray:
    """The panels side by side, as an RGB array. The same words have the same colour in all of them."""
    height, width = rgb.shape[:2]
    scale = min(max(width, height, _SHORTEST), _LONGEST) / max(width, height)
    photo = scaled(rgb, scale)
    colours: dict[tuple[Span, ...], Colour] = {}
    for panel in panels:
        for phrase in sorted({_words_of(text, finding) for finding in panel.findings}):
            colours.setdefault(phrase, colour_of(len(colours)))
    size = max(15, round(max(photo.size) / 42))
    panel_width = max(photo.width, _NARROWEST)
    columns = []
    for panel in panels:
        phrases = [_words_of(text, finding) for finding in panel.findings]
        boxed = photo.copy()
        _draw_boxes(boxed, text, panel.findings, [colours[phrase] for phrase in phrases], scale, size - 2)
        parts = [boxed, _caption(text, {phrase: colours[phrase] for phrase in phrases}, size + 2, panel_width)]
        if any(other.title for other in panels):
            parts.insert(0, title_bar(panel.title, size, panel_width))
        columns.append(stack(parts))
    return np.array(stack(columns, across=True, gap=MARGIN))


def _words_of(text: str, finding: Finding) -> tuple[Span, ...]:
    return tuple(snap_to_words(text, finding.spans))


def scaled(rgb: np.ndarray, scale: float) -> Image.Image:
    size = (max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale)))
    return Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def stack(parts: Sequence[Image.Image], across: bool = False, gap: int = 0) -> Image.Image:
    """Images in a column or a row, on white, aligned at the left or the top."""
    axis = 0 if across else 1
    along = sum(part.size[axis] + gap for part in parts) - gap
    other = max(part.size[1 - axis] for part in parts)
    sheet = Image.new("RGB", (along, other) if across else (other, along), "white")
    position = 0
    for part in parts:
        sheet.paste(part, (position, 0) if across else (0, position))
        position += part.size[axis] + gap
    return sheet


def title_bar(title: str, size: int, width: int) -> Image.Image:
    bar = Image.new("RGB", (width, 2 * size), "white")
    shown = shorten(title, size, width - 2 * MARGIN) if title else ""
    ImageDraw.Draw(bar).text((MARGIN, size), shown, GREY, font_for(shown, size), anchor="lm")
    return bar


def _draw_boxes(
    image: Image.Image, text: str, findings: Sequence[Finding], colours: Sequence[Colour], scale: float, size: int
) -> None:
    draw = ImageDraw.Draw(image)
    boxes = [
        (finding, colour_of(finding.track_id - 1) if finding.track_id else colour, _inside(finding.box, scale, image))
        for finding, colour in zip(findings, colours, strict=True)
        if finding.box is not None
    ]
    sides = [max(right - left, bottom - top) for _, _, (left, top, right, bottom) in boxes]
    size = min(size, max(_SMALLEST_TAG, round(np.median(sides or [0]) / 3)))  # small things get small tags
    for finding, colour, _ in reversed(boxes):
        if finding.mask:
            _tint(image, rle.decode(finding.mask), colour, scale)
    for _, colour, box in reversed(boxes):
        draw.rectangle(box, outline=colour, width=max(2, round(size / 5)))
    if len(boxes) * 6 * size * (size + 6) > _MOST_TAGGED * image.width * image.height:
        return  # the tags would hide the things, and the caption has the colours
    taken: list[Rectangle] = []
    tags = []
    for finding, colour, box in boxes:
        label = shorten(phrase_text(text, finding.spans), size, max(image.width / 2, 4 * size))
        label += (
            f" #{finding.track_id}" if finding.track_id else "" if finding.score is None else f" {finding.score:.2f}"
        )
        label += " (ignored)" * finding.is_ignored
        font = font_for(label, size)
        taken.append(_tag_place(box, font.getlength(label) + 8, size + 6, image, taken))
        tags.append((taken[-1], label, font, colour))
    for place, label, font, colour in reversed(tags):
        draw.rectangle(place, fill=colour)
        draw.text((place[0] + 4, (place[1] + place[3]) / 2), label, INK, font, anchor="lm")


def _tint(image: Image.Image, patch: rle.Patch, colour: Colour, scale: float) -> None:
    size = [max(1, round(side * scale)) for side in patch.is_inside.shape[::-1]]
    if patch.is_inside.size:
        opacity = Image.fromarray(patch.is_inside * np.uint8(_MASK_OPACITY)).resize(size, Image.Resampling.BILINEAR)
        image.paste(colour, (round(patch.left * scale), round(patch.top * scale)), opacity)


def _inside(box: Sequence[float], scale: float, image: Image.Image) -> Rectangle:
    corners = np.nan_to_num(np.reshape(box, (2, 2)) * scale).clip(0, np.array(image.size) - 1)
    (left, top), (right, bottom) = np.sort(corners, 0).tolist()
    return left, top, right, bottom


def _tag_place(box: Rectangle, width: float, height: float, image: Image.Image, taken: list[Rectangle]) -> Rectangle:
    """The first corner of the box where a label hides no other."""
    tops = (box[1] - height, box[1], box[3] - height, box[3], box[1] + height)
    places = [
        (left, top, left + width, top + height)
        for top in (max(0, min(top, image.height - height)) for top in tops)
        for left in (max(0, min(left, image.width - width)) for left in (box[0], box[2] - width))
    ]

    def is_free(a: Rectangle) -> bool:
        return not any(a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for b in taken)

    return next(filter(is_free, places), places[0])


def _caption(text: str, colours: dict[tuple[Span, ...], Colour], size: int, width: int) -> Image.Image:
    """A word is marked in its first phrase's colour, and underlined in those of the next two."""
    pieces = set_lines(text, size, width - 2 * MARGIN)
    pitch, band = round(1.75 * size), round(1.3 * size)
    rule = max(2, size // 6)
    lines = pieces[-1].line + 1 if pieces else 0
    sheet = Image.new("RGB", (width, lines * pitch + 2 * MARGIN), "white")
    draw = ImageDraw.Draw(sheet)
    depth = [0] * len(pieces)  # how many phrases have marked each piece
    for phrase, colour in colours.items():
        for start, end in phrase:
            own = [index for index, piece in enumerate(pieces) if start <= piece.span[0] < end]
            level = max((depth[index] for index in own), default=0)
            for line in {pieces[index].line for index in own}:
                run = [pieces[index] for index in own if pieces[index].line == line]
                top = MARGIN + line * pitch
                rows = (
                    (top, top + band)
                    if level == 0
                    else (top + band + (level - 1) * rule + 1, top + band + level * rule)
                )
                left, right = min(piece.left for piece in run), max(piece.right for piece in run)
                if level <= 2:
                    draw.rectangle((MARGIN + left - 1, rows[0], MARGIN + right + 1, rows[1]), fill=colour)
            for index in own:
                depth[index] = level + 1
    for piece in pieces:
        draw.text((MARGIN + piece.left, MARGIN + piece.line * pitch + size), piece.text, INK, piece.font, anchor="ls")
    return sheet
