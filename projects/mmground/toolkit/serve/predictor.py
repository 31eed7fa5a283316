"""From the values of the page's fields to those of its result, with a message for whatever goes wrong."""

import base64
import html
import json
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import gradio as gr

from mmground.errors import GroundingError, GroundingWarning, warn
from mmground.pictures.videos import is_video
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.serve.answers import SMALL_THINGS, Shown, show
from mmground.toolkit.serve.marks import NAME, Mark, to_examples
from mmground.utils.images import read_rgb
from mmground.visualization.panels import scaled

_BASELINE = "This is a small research baseline: it draws a box for almost any text, even where the thing is absent."
MASKS, TILES = "Masks", f"{SMALL_THINGS} (slower)"
ALL_NAMED = "All that is named"
EXPIRED = "The upload has expired; add the photograph again."


def data_url(kind: str, content: bytes) -> str:
    """A file inside the page, which needs nothing more of the server."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _outputs(notes: Sequence[str], picture: Any = None, shown: Shown | None = None) -> tuple[Any, ...]:
    """A value for every part of the result, so that nothing of an earlier one stays."""
    message = "".join(f'<p role="alert">{html.escape(note[0].upper() + note[1:])}</p>' for note in notes)
    parts = [message or None, picture, None, None, None]
    if shown:
        file = data_url("application/json", json.dumps(shown.result, indent=1).encode())
        link = f'<a download="boxes.json" href="{file}">Download these boxes as JSON</a>'
        parts[1:] = shown.picture, "\n".join(shown.lines), shown.rounds, link
    return tuple(gr.update(value=part, visible=part is not None) for part in parts)


class PageHandler:
    """Gives the page's outputs for the values of its fields. The arguments are those of `build_page`."""

    def __init__(self, name: str, load: Callable[[str], Any], baselines: Sequence[str]) -> None:
        self.name, self.load, self.baselines = name, cache(load), baselines
        self._taught = lru_cache(1)(self._teach)

    def _teach(self, model: str, marks: tuple[Mark, ...]) -> Any:
        if model != self.name:
            raise GroundingError(f'this model takes only words. To use your examples, choose "{ALL_NAMED}".')
        if not all(os.path.isfile(mark.path) for mark in marks):
            raise GroundingError("the photograph of an example has expired; forget the examples and mark them again.")
        return self.load(model).like(to_examples(marks))

    def predict(
        self,
        model: str,
        path: str | None,
        sentence: str | None,
        classes: str | None,
        phrases: str | None,
        chosen: str | None,
        extras: Sequence[str],
        marks: tuple[Mark, ...],
        use_marks: bool,
    ) -> tuple[Any, ...]:
        """`_outputs`, then the threshold that applies. Unless one is `chosen`, the model's own does."""
        sentence, classes, applied, rgb = sentence or "", (classes or "").strip(), gr.skip(), None
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", GroundingWarning)
                inferencer = self.load(model)
                applied = inferencer.score_threshold
                rgb = _read(path)
                if marks and use_marks:
                    inferencer, classes = self._taught(model, marks), NAME
                elif bool(sentence.strip()) == bool(classes):
                    raise GroundingError("now type either a sentence or some classes.")
                steps = PostProcessing((inferencer.tile or "auto") if TILES in extras else None, MASKS in extras)
                shown = show(
                    inferencer, rgb, sentence, classes, phrases or "", float(chosen) if chosen else None, steps
                )
        except Exception as error:  # Gradio's own handling would leave the earlier result on the page
            if not isinstance(error, GroundingError):
                traceback.print_exc()
            picture = None if rgb is None else scaled(rgb, min(1, 1280 / max(rgb.shape)))
            return *_outputs([str(error) or repr(error)], picture), applied
        notes = [str(each.message) for each in caught if each.category is GroundingWarning]
        if model in self.baselines:
            notes.append(_BASELINE)
        shown.result["image"] = Path(str(path)).name
        return *_outputs(notes, shown=shown), shown.threshold


def _read(path: str | None) -> Any:
    if path is None:
        raise GroundingError("add a photograph first.")
    if not os.path.isfile(path):
        raise GroundingError(EXPIRED)
    try:
        rgb = read_rgb(path, Path(path).name)
    except GroundingError as error:
        cause = "It is a video, which `mmground infer` takes." if is_video(path) else error
        raise GroundingError(f"this file cannot be used. {cause}") from None
    if is_video(path):
        warn("this is the first of the file's pages; `mmground infer` takes them all.")
    return rgb
