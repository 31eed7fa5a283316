"""YOLO: a text file for each image, with Darknet's file of names or Ultralytics' data.yaml."""

import os
from collections.abc import Iterator
from pathlib import Path

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.class_files import names_in, read_yaml
from mmground.formats.labelling.common import (
    SPLIT_NAMES,
    ImageFinder,
    LabelledImage,
    Shape,
    bounds,
    entries,
    files_in,
    spellings,
)
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import text_lines
from mmground.images import IMAGE_SUFFIXES, image_size

_NAME_FILES = ("data.yaml", "[!.]*.yaml", "[!.]*.yml", "[!.]*.names", "classes.txt", "_darknet.labels")
_OTHER_FILES = {"classes", "notes", "readme", *(name for names in SPLIT_NAMES.values() for name in names)}


def names_file(folder: Path) -> Path | None:
    found = (path for pattern in _NAME_FILES for path in sorted(folder.glob(pattern)))
    return next((path for path in found if path.suffix[:2] != ".y" or b"names" in path.read_bytes()), None)


def label_files(folder: Path) -> list[Path]:
    return [path for path in files_in(folder, ".txt") if path.name.lower().partition(".")[0] not in _OTHER_FILES]


def yaml_splits(path: Path) -> dict[str, list[str]]:
    """The places of each split's images, as a data.yaml gives them."""
    settings = fields.as_object(read_yaml(path), f"{path}: the file") if path.suffix in (".yaml", ".yml") else {}
    places = {key.lower(): value for key, value in settings.items() if value and spellings(key)[0] in SPLIT_NAMES}
    return {key: value if isinstance(value, list) else [value] for key, value in places.items() if value != "null"}


def read(source: Source) -> Iterator[Entry]:
    """An image without a label file shows none of the classes."""
    root = source.path if source.path.is_dir() else source.path.parent
    near = (names_file(folder) for folder in (root, *root.absolute().parents[:2], root / "labels"))
    if (listing := source.path if source.path.is_file() else next(filter(None, near), None)) is None:
        raise GroundingError(
            f"{root}: these are YOLO labels, but no data.yaml, *.names or classes.txt names the classes"
        )
    names, splits = names_in(listing), yaml_splits(listing) if listing.parent == root else {}
    if source.split is not None:
        splits = {key: places for key, places in splits.items() if key in spellings(source.split)}
        if not splits:
            raise GroundingError(
                f"{listing}: there is no split {source.split!r}; it has {', '.join(yaml_splits(listing)) or 'none'}"
            )
    elif len({str(places) for places in splits.values()}) > 1:
        source.notes.append(f"{listing}: all images are read; --split chooses among {', '.join(splits)}")
    if splits:
        images = [image for places in splits.values() for place in places for image in _images_at(listing, place)]
        pairs = {image: _label_of(image) for image in images}
    else:
        find = ImageFinder(
            source, root / "images", root, root.parent / "images", Path(str(root).replace("labels", "images"))
        )
        pairs = {_label_of(image): image for image in files_in(root, *IMAGE_SUFFIXES)}
        for label in label_files(root):
            pairs.setdefault(label, Path(find(str(label.relative_to(root).with_suffix("")))))
        labelled = {image for label, image in pairs.items() if label.is_file()}
        pairs = {image: label for label, image in sorted(pairs.items()) if label.is_file() or image not in labelled}
    if bare := sum(not label.is_file() for label in pairs.values()):
        if bare == len(pairs):
            raise GroundingError(f"{root}: no image has a label file, such as {next(iter(pairs.values()))}")
        source.notes.append(f"{root}: {bare:,} images have no label file, and count as showing none of the classes")
    source.has_image_folder = True
    return entries(source, (_image(image, label, root, names) for image, label in pairs.items()), names)


def _images_at(listing: Path, place: str) -> list[Path]:
    """`path` is often another machine's, and Roboflow starts with "../" although the folder is beside the file."""
    home, place = listing.parent, place.replace("\\", "/")
    base, parts = home / read_yaml(listing).get("path", ""), Path(place).parts
    for path in (
        home / place.removeprefix("../"),
        base / place,
        home / place,
        *(home.joinpath(*parts[n:]) for n in range(1, len(parts))),
    ):
        if path.is_dir():
            return files_in(path, *IMAGE_SUFFIXES)
        if path.is_file():
            lines = [line.replace("\\", "/") for _, line in text_lines(path)]
            return [home / (line if (home / line).exists() else line.removeprefix("data/")) for line in lines]
    raise GroundingError(f"{listing}: the images {place!r} do not exist")


def _label_of(image: Path) -> Path:
    """Under `labels` in place of the last `images` of its path, or else beside it."""
    before, found, after = f"{os.sep}{image}".rpartition(f"{os.sep}images{os.sep}")
    apart, beside = Path(before[1:], "labels", after).with_suffix(".txt"), image.with_suffix(".txt")
    return apart if found and not beside.is_file() else beside


def _image(image: Path, label: Path, root: Path, names: list[str]) -> LabelledImage:
    with fields.located(f"{label} (its boxes are fractions of the image's size; --images names the folder)"):
        size = image_size(image)
    shapes = []
    for where, line in text_lines(label) if label.is_file() else ():
        with fields.located(where):
            shapes.append(_shape(line.split(), size, names))
    name = label.relative_to(root) if label.is_relative_to(root) else Path(label.name)
    parts = [part for part in name.with_suffix("").parts if part != "labels"]
    return LabelledImage(str(label), "/".join(parts), str(image), size, shapes)


def _shape(words: list[str], size: tuple[int, int], names: list[str]) -> Shape:
    label, values = (
        fields.as_integer(words[0], "the class"),
        [fields.as_number(word, "a coordinate") for word in words[1:]],
    )
    if not 0 <= label < len(names):
        raise GroundingError(f"the class {label} is not one of the {len(names)} named ones, which count from 0")
    if len(values) < 4 or (len(values) > 5 and len(values) % 2):
        raise GroundingError(
            f"a class is followed by centre x, y, width and height, or a polygon, not by {len(values)} numbers"
        )
    if max(values[:4]) > 1.5:
        raise GroundingError(
            f"coordinates are fractions of the image, from 0 to 1, not pixels such as {max(values[:4]):g}"
        )
    if len(values) > 5:
        points = [(x * size[0], y * size[1]) for x, y in zip(values[::2], values[1::2], strict=True)]
        return Shape(names[label], bounds(points, "the polygon"), "polygon or rotated box")
    x, y, width, height = (value * side for value, side in zip(values, size * 2, strict=False))  # a fifth is a score
    return Shape(names[label], [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
