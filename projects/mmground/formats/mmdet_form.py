"""Reading the text, phrases and labels of a record or a sample as mmdet's data sets and transforms give them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmground.errors import GroundingError
from mmground.formats.class_lists import class_caption, default_prompt
from mmground.formats.records import whole_phrase


def read_form(fields: Any, labels: Sequence[int]) -> tuple[dict[str, Any], list[int]]:
    """Read mmdet's forms as one caption, a list of phrases, and labels that are indices into that list.

    Args:
        fields: A dict or a `DetDataSample`. Its `text` may be class names (`CocoDataset`) or a label map, and its
            phrases may be a dict by label (`ODVGDataset`, `RandomSamplingNegPos`), or -1 for the whole text
            (`MDETRStyleRefCocoDataset`). `phrase_ids` (`Flickr30kDataset`) stand for the labels.
        labels: The label of each box.

    Returns:
        The fields that change, and the index of each box's phrase. Our own form comes back as it is.
    """
    text, phrases = fields.get("text"), fields.get("tokens_positive")
    if phrases is None and isinstance(fields.get("phrases"), Mapping):
        phrases = {label: region["tokens_positive"] for label, region in fields.get("phrases").items()}
    if isinstance(text, list | tuple | Mapping):
        names = text if isinstance(text, Mapping) else dict(enumerate(text))
        prompts = [_prompt(name, fields.get("caption_prompt") or {}) for name in names.values()]
        return _class_list(prompts), _renumbered(labels, {int(label): row for row, label in enumerate(names)})
    if isinstance(phrases, Mapping) and fields.get("dataset_mode") == "OD":
        # RandomSamplingNegPos marks only the classes with a box, and draws those as absent classes too.
        present = {label: text[start:end] for label, [(start, end)] in phrases.items()}
        pattern = "|".join([*map(re.escape, sorted(present.values(), key=len, reverse=True)), ".+?"])
        drawn = list(dict.fromkeys(name.strip() for name in re.findall(rf"({pattern})\. ", text)))
        rows = {label: drawn.index(name.strip()) for label, name in present.items()}
        return _class_list(drawn), _renumbered(labels, rows)
    if isinstance(phrases, Mapping):
        rows = {label: row for row, label in enumerate(phrases)}
        return {"tokens_positive": list(phrases.values())}, _renumbered(labels, rows)
    if isinstance(phrases, int) and labels:
        return {"tokens_positive": [whole_phrase(text)]}, [0] * len(labels)
    phrase_ids = fields.get("phrase_ids", labels)
    return {}, list(phrase_ids if len(phrase_ids) == len(labels) else labels)


def _prompt(name: str, caption_prompt: Mapping[str, Mapping[str, str]]) -> str:
    words = caption_prompt.get(name, {})
    return default_prompt(words.get("prefix", "") + words.get("name", name) + words.get("suffix", ""))


def _class_list(names: Sequence[str]) -> dict[str, Any]:
    text, phrases = class_caption(names)
    return {"text": text, "tokens_positive": phrases, "custom_entities": True}


def _renumbered(labels: Sequence[int], rows: Mapping[int, int]) -> list[int]:
    if unknown := set(labels) - rows.keys():
        raise GroundingError(f"a box has the label {min(unknown)}, which names none of the {len(rows)} phrases")
    return [rows[label] for label in labels]
