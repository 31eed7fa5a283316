"""YOLO: a text file for each image, with Darknet's file of names or Ultralytics' data.yaml."""

import os
from collections.abc import Iterator
from pathlib import Path

from mmground.errors import GroundingError, counted
from mmground.formats import fields
from mmground.formats.class_files import YAML_SUFFIXES, names_in
from mmground.formats.labelling.common import LabelledImage, Shape, bounds, entries
from mmground.formats.labelling.splits import chosen
from mmground.formats.labelling.yolo_layout import LABELLED_HERE, Pair, YoloLayout, locate, names_file, settings_in
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import byte_lines, start_of, text_lines
from mmground.utils.files import os_to_text
from mmground.utils.images import image_size

_MOST_FRACTION = 1.5  # a box may reach a little outside its image


def read(source: Source) -> Iterator[Entry]:
    """An image without a label file shows none of the classes."""
    root = source.path if source.path.is_dir() else source.path.parent
    near = (names_file(folder) for folder in (root, *root.absolute().parents[:2], root / "labels"))
    if (listing := source.path if source.path.is_file() else next(filter(None, near), None)) is None:
        raise GroundingError(
            f"{root}: these are YOLO labels, but no data.yaml, *.names or classes.txt names the classes"
        )
    names, keypoints, layout = _names(listing), _keypoint_numbers(listing), YoloLayout(source, root, listing)
    splits = layout.splits()
    if source.split is None and start_of(listing).startswith(LABELLED_HERE.strip().encode()):
        source.splits, splits = tuple(splits), {"": [pair for pairs in splits.values() for pair in pairs]}
    pairs = chosen(source, splits, lambda pair: pair.image)
    images = []
    for pair in _with_images(source, list(pairs)):
        with fields.located(f"{pair.label} (its boxes are fractions of the image's size; --images names the folder)"):
            size = image_size(pair.image)
        shapes = list(_shapes(pair.label, size, names, keypoints))
        name = os_to_text(layout.name_of(pair.label))
        images.append(LabelledImage(str(pair.label), name, pair.image, size, shapes, pairs[pair]))
    source.has_image_folder = True
    return entries(source, images, names)


def _names(listing: Path) -> list[str]:
    """A class is known by its position, so whatever could shift the positions is refused."""
    settings, path = settings_in(listing), listing
    if listing.suffix == ".data":
        if (found := locate(settings.get("names") or "obj.names", listing.parent)) is None:
            raise GroundingError(f"{listing}: the file of names, {settings.get('names')!r}, does not exist")
        path = found
    names = names_in(path)
    if path.suffix.lower() not in YAML_SUFFIXES:
        for number, line in byte_lines(path):
            if number <= len(names) and not line.decode("utf-8-sig").strip():
                cause = "tools disagree on whether a blank line counts as a class; delete it, or write a name there"
                raise GroundingError(f"{path}, line {number}: {cause}")
    if (stated := settings.get("nc")) and str(stated) != str(len(names)):
        raise GroundingError(f'{listing}: "nc" is {stated}, but it has {counted(len(names), "name")}')
    return names


def _keypoint_numbers(listing: Path) -> int:
    """How many numbers follow the box in a row of a pose data set."""
    with fields.located(str(listing)):
        shape = fields.as_list(settings_in(listing).get("kpt_shape") or [0, 0], '"kpt_shape"')
        if len(shape) != 2:
            raise fields.wrong('"kpt_shape"', "[keypoints, numbers for each]", shape)
        return fields.as_integer(shape[0], '"kpt_shape"') * fields.as_integer(shape[1], '"kpt_shape"')


def _with_images(source: Source, pairs: list[Pair]) -> list[Pair]:
    """As Ultralytics does, pass over a label whose image is gone, unless that image may be here by another name."""
    kept = [pair for pair in pairs if pair.is_listed or os.path.isfile(pair.image)]
    if not kept:
        return pairs  # reading the first image's size says what is missing
    bare, lost = [pair for pair in kept if not pair.label.is_file()], sorted(p.label for p in set(pairs) - set(kept))
    if len(bare) == len(kept) and not lost:
        raise GroundingError(f"{source.path}: no image has a label file, such as {bare[0].label}")
    if bare and lost:
        cause = f"the label has no image, and {bare[0].image} has no label; rename the label, or remove it"
        raise GroundingError(f"{lost[0]}: {cause}")
    source.doubts += [("missing_image", str(label), "the label has no image, and is left out") for label in lost]
    if bare:
        images = counted(len(bare), "image has", "images have")
        source.notes.append(f"{source.path}: {images} no label file, and so none of the classes")
    return kept


def _shapes(label: Path, size: tuple[int, int], names: list[str], keypoints: int) -> Iterator[Shape]:
    """A repeated row counts once, as in Ultralytics."""
    rows = {tuple(line.split()): where for where, line in (text_lines(label) if label.is_file() else ())}
    for (first, *words), where in rows.items():
        with fields.located(where):
            number, values = fields.as_integer(first, "the class"), [fields.as_number(w, "a coordinate") for w in words]
            if not 0 <= number < len(names):
                raise GroundingError(
                    f"the class {number} is not one of the {len(names)} named ones, which count from 0"
                )
            yield _shape(names[number], values, size, keypoints)


def _shape(name: str, values: list[float], size: tuple[int, int], keypoints: int) -> Shape:
    if keypoints and len(values) not in (4, 4 + keypoints, 5 + keypoints):
        raise GroundingError(f'by "kpt_shape", a class is followed by {4 + keypoints} numbers, not by {len(values)}')
    values = values[:4] if keypoints else values
    if len(values) < 4 or (len(values) > 5 and (len(values) % 2 or max(values[4:]) == 2)):
        raise GroundingError(
            "a class is followed by centre x, y, width and height, or a polygon, not by "
            f'{counted(len(values), "number")}; rows with keypoints need "kpt_shape" in data.yaml'
        )
    if (most := max(values if len(values) > 5 else values[:4])) > _MOST_FRACTION:
        raise GroundingError(f"coordinates are fractions of the image, from 0 to 1, not pixels such as {most:g}")
    if len(values) > 5:
        points = [(x * size[0], y * size[1]) for x, y in zip(values[::2], values[1::2], strict=True)]
        return Shape(name, bounds(points, "the polygon"), "polygon or rotated box")
    x, y, width, height = (value * side for value, side in zip(values, size * 2, strict=False))  # a fifth is a score
    return Shape(name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
