"""The first stage: from a record to the phrases of its caption."""

from collections.abc import Callable
from pathlib import Path

from mmground.errors import GroundingError
from mmground.formats import Record, Records, fields
from mmground.formats.jsonl import read_phrase
from mmground.formats.limits import MAX_PHRASES, check_limit
from mmground.formats.text_files import json_lines
from mmground.spans import Phrase

Extractor = Callable[[Record], list[Phrase]]
SPACY_MODEL = "en_core_web_sm"


def spacy_extractor(model: str = SPACY_MODEL) -> Extractor:
    """The noun chunks of a spaCy pipeline, given by name or folder."""
    try:
        import spacy
    except ImportError:
        raise GroundingError('spaCy is not installed: pip install "mmground[spacy]", or give --phrases') from None
    try:
        pipeline = spacy.load(model, exclude=["ner", "lemmatizer"])
    except OSError:
        raise GroundingError(f"spaCy has no model {model!r}: python -m spacy download {SPACY_MODEL}") from None
    if not pipeline.has_pipe("parser"):
        raise GroundingError(f"the spaCy model {model!r} has no parser, which noun chunks need")

    def extract(record: Record) -> list[Phrase]:
        chunks = pipeline(record["text"]).noun_chunks
        return [[(chunk.start_char, chunk.end_char)] for chunk in chunks if chunk.text.strip()]

    return extract


def given_phrases(record: Record) -> list[Phrase]:
    """The data set's own phrases. Table 2's R@1 is measured with these."""
    return record["tokens_positive"]


def file_extractor(path: Path, records: Records) -> Extractor:
    """Phrases from any other tool: a line {"id", "phrases"} for each sample, with phrases as in a data file."""
    texts = {str(record["img_id"]): record["text"] for record in records}
    found: dict[str, list[Phrase]] = {}
    for where, line in json_lines(path):
        with fields.located(where):
            key = str(fields.as_id(fields.required(line, "id"), '"id"'))
            if key in found or key not in texts:
                raise GroundingError(f"the id {key!r} is {'repeated' if key in found else 'not in the data set'}")
            phrases = fields.as_list(fields.required(line, "phrases"), '"phrases"')
            check_limit(len(phrases), MAX_PHRASES, "phrases in a sample")
            found[key] = [read_phrase(phrase, texts[key]) for phrase in phrases]
    for key in texts:
        if key not in found:
            raise GroundingError(f'{path}: sample {key!r} has no line; write "phrases": [] where none were found')
    return lambda record: found[str(record["img_id"])]
