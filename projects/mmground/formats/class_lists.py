"""Lists of class names: as users give them, and as a caption whose phrases are the names."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.limits import MAX_PHRASES, check_limit
from mmground.formats.records import Record
from mmground.formats.text_files import decode, text_lines
from mmground.spans import phrase_text

SEPARATOR = ". "
Classes = Mapping[str, str] | Iterable[str | tuple[str, str]] | str | os.PathLike[str]


def class_caption(names: Sequence[str]) -> tuple[str, list[list[list[int]]]]:
    """The caption of class names, and the phrase of each."""
    phrases, start = [], 0
    for name in names:
        phrases.append([[start, start + len(name)]])
        start += len(name) + len(SEPARATOR)
    return SEPARATOR.join(names), phrases


def default_prompt(name: str) -> str:
    return " ".join(name.replace("_", " ").split()) or name


def class_prompts(record: Record, own: Mapping[str, str]) -> list[str]:
    """What to ask for each phrase of a record of class names; `own` has the prompts that are not the names."""
    names = (phrase_text(record["text"], spans) for spans in record["tokens_positive"])
    return [own.get(name) or default_prompt(name) for name in names]


def read_classes(classes: Classes) -> dict[str, str]:
    """Each class's name and prompt, from names, `name=prompt` pairs, a mapping, or a file of those."""
    if isinstance(classes, (str, os.PathLike)):
        classes = [classes]  # type: ignore[list-item]
    if not isinstance(classes, Iterable):
        raise fields.wrong("the classes", "a list of names, a mapping from names to prompts, or a file", classes)
    given: list[Any] = list(classes.items() if isinstance(classes, Mapping) else classes)
    where = "the classes"
    if len(given) == 1 and isinstance(given[0], (str, os.PathLike)) and _is_file_name(given[0]):
        where, given = os.fspath(given[0]), list(names_in(Path(given[0])))
    with fields.located(where):
        pairs = [
            item if isinstance(item, tuple) else fields.as_text(item, "a name").partition("=")[::2] for item in given
        ]
        pairs = [
            (fields.as_text(name, "a name").strip(), fields.as_text(prompt, "a prompt").strip())
            for name, prompt in pairs
        ]
        check_names([name for name, _ in pairs])
    return {name: prompt or default_prompt(name) for name, prompt in pairs}


def check_names(names: Sequence[str]) -> None:
    check_limit(len(names), MAX_PHRASES, "classes")
    if not names:
        raise GroundingError("there is no class")
    for number, name in enumerate(names, 1):
        if not name.strip() or any(ord(char) < 32 for char in name):
            raise GroundingError(f"name {number}, {name!r}, is blank or holds a control character")
    if (repeated := Counter(names).most_common(1)[0])[1] > 1:
        raise GroundingError(f"the name {repeated[0]!r} is repeated")


def _is_file_name(value: str | os.PathLike[str]) -> bool:
    return not isinstance(value, str) or value.lower().endswith((".txt", ".names", ".yaml", ".yml"))


def names_in(path: Path) -> list[str]:
    """The lines of a text file, or the `names` of a YOLO data.yaml."""
    if not path.is_file():
        raise GroundingError(f"{path}: the file of class names does not exist")
    if path.suffix.lower() not in (".yaml", ".yml"):
        return [line for _, line in text_lines(path)]
    settings = read_yaml(path)
    with fields.located(str(path)):
        names = fields.required(settings, "names")
        if isinstance(names, dict):
            if set(names) != set(map(str, range(len(names)))):
                raise GroundingError(f'"names" must be numbered from 0 without gaps, not {", ".join(names)}')
            names = [names[str(number)] for number in range(len(names))]
        return [fields.as_text(name, "a name") for name in fields.as_list(names, '"names"')]


def read_yaml(path: Path) -> Any:
    """Every value as text, so that a class called "no" or "007" keeps its name."""
    try:
        return yaml.load(decode(path.read_bytes(), str(path)), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise GroundingError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
