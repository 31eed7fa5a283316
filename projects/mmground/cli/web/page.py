"""The local page of `mmground demo`. It needs the `demo` extra."""

import html
import importlib.util
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from mmground.cli.web.answers import show
from mmground.cli.web.marks import NAME, Marks
from mmground.errors import GroundingError, GroundingWarning
from mmground.images import read_rgb
from mmground.pictures.panels import scaled
from mmground.steps.options import Steps

# scikit-image's photographs, which are in the public domain or under CC0, each with a sentence or with classes.
EXAMPLES = {
    "Astronaut": ("astronaut.png", "A smiling woman in an orange suit sits behind a black helmet.", ""),
    "Coffee": ("coffee.png", "", "cup, spoon, saucer, laptop"),
    "Cat": ("chelsea.png", "the eye on the left", ""),
}
_BASELINE = "This is a small research baseline: it draws a box for almost any text, even where the thing is absent."
_MASKS, _TILES = "Masks", "Small things (slower)"
# The settings stand under the question on a wide screen, and under the answer on a phone.
_CSS = """
#parts {display: grid; grid-template: "question result" auto "settings result" 1fr / minmax(0, 2fr) minmax(0, 3fr)}
#question {grid-area: question} #result {grid-area: result} #settings {grid-area: settings}
#parts > div {min-width: 0 !important}
#drop .wrap {font-size: small; min-height: 0}
#answer img {max-height: 460px}
#message .html-container {padding: 0}
#message p {margin: 0; padding: 8px 12px; border-left: 4px solid #d97706; background: #fef3c7; color: #451a03}
@media (max-width: 720px) {
  #parts {grid-template: "question" "result" "settings" / minmax(0, 1fr)}
  #parts, #parts > div {gap: 8px}
  #drop, #drop > button {height: 44px !important} #drop .icon-wrap, #drop label {display: none}
  #drop .wrap {flex-direction: row; gap: 4px; padding: 0}
  #answer img {max-height: 42vh}
}
"""


def _outputs(notes: Sequence[str], picture: Any = None, lines: str = "", rounds: Any = None, file: Any = None) -> Any:
    """A value for every part of the result, so that nothing of an earlier one stays."""
    message = "".join(f'<p role="alert">{html.escape(note[0].upper() + note[1:])}</p>' for note in notes)
    return tuple(
        gr.update(value=part, visible=part is not None)
        for part in (message or None, picture, lines or None, rounds, file)
    )


def _saved(result: dict[str, Any]) -> str:
    file = Path(tempfile.mkdtemp(dir=get_upload_folder()), "boxes.json")
    file.write_text(json.dumps(result, indent=1))
    return str(file)


def build_page(
    name: str, load: Callable[[str], Any], baselines: Sequence[str] = (), referring: str | None = None
) -> gr.Blocks:
    """A page for a model, which is loaded now. The referring model and the baselines are loaded when chosen.

    Gradio never opens the photograph, so that a bad file gets our message. What the user typed comes back only in text
    boxes, in pictures and escaped: Gradio reads its Markdown and toasts as HTML.
    """
    load = cache(load)
    first_threshold = load(name).score_threshold
    os.makedirs(get_upload_folder(), exist_ok=True)

    @lru_cache(1)
    def taught(model: str, marks: Marks) -> Any:
        return load(model).like(marks.examples())

    def answer(
        model: str,
        path: str | None,
        sentence: Any,
        classes: Any,
        phrases: Any,
        threshold: Any,
        extras: Any,
        marks: Marks,
    ) -> Any:
        if type(threshold) not in (int, float) or not 0 <= threshold <= 1:  # its field is being edited
            return gr.skip()
        if path is None:
            return _outputs(["Add a photograph first."])
        if not os.path.isfile(path):
            return _outputs(["The upload has expired; add the photograph again."])
        sentence, classes = sentence or "", (classes or "").strip()
        try:
            rgb = read_rgb(path, Path(path).name)
        except GroundingError as error:
            return _outputs([f"This file cannot be used. {error}"])
        try:
            by_example = bool(marks.boxes) and not (sentence.strip() or classes)
            if bool(sentence.strip()) == bool(classes) and not by_example:
                raise GroundingError("now type either a sentence or some classes.")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", GroundingWarning)
                steps = Steps("auto" if _TILES in (extras or ()) else None, _MASKS in (extras or ()))
                inferencer, classes = (taught(model, marks), NAME) if by_example else (load(model), classes)
                shown = show(inferencer, path, sentence, classes, phrases or "", threshold, steps)
        except GroundingError as error:
            return _outputs([str(error).replace(path, "the photograph")], scaled(rgb, min(1, 1280 / max(rgb.shape))))
        notes = [str(each.message) for each in caught if each.category is GroundingWarning]
        file = _saved({**shown.result, "image": Path(path).name})
        return _outputs(
            notes + [_BASELINE] * (model in baselines), shown.picture, "\n".join(shown.lines), shown.rounds, file
        )

    def own_threshold(model: str) -> Any:
        try:
            return load(model).score_threshold
        except GroundingError:  # `answer` reports it
            return gr.skip()

    def example(title: str) -> tuple[str, ...]:
        file, *question = EXAMPLES[title]
        return os.path.join(importlib.import_module("skimage.data").data_dir, file), *question, ""

    def mark(marks: Marks, path: str, click: gr.SelectData) -> tuple[Any, ...]:
        marks = marks.clicked(path, *click.index)
        return marks, marks.picture(path), "", ""

    def answer_marks(*values: Any) -> Any:
        return gr.skip() if len(values[-1].corners) % 2 else answer(*values)

    with gr.Blocks(title="mmground", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gr.Markdown("**mmground** finds the things you name.")
        photograph, marks = gr.State(None), gr.State(Marks())
        with gr.Row(elem_id="parts"):
            with gr.Column(elem_id="question"):
                drop = gr.File(label="Photograph", height=110, elem_id="drop")
                with gr.Row():
                    offered = EXAMPLES if importlib.util.find_spec("skimage") else {}
                    examples = {title: gr.Button(title, size="sm", min_width=60) for title in offered}
                sentence = gr.Textbox(label="Sentence", placeholder="A man throws a ball.", max_lines=1)
                # With more than one line, a pasted column keeps its line breaks.
                classes = gr.Textbox(label="Or classes", placeholder="cat, dog, traffic light", lines=1, max_lines=3)
                tasks = [
                    ("All that is named", name),
                    *([("The one that is described", referring)] if referring else []),
                ]
                task = gr.Radio(tasks, value=name, show_label=False, container=False, visible=bool(referring))
                button = gr.Button("Find", variant="primary")
            with gr.Column(elem_id="result"):
                plain: dict[str, Any] = {"format": "png", "show_label": False, "buttons": ["download", "fullscreen"]}
                message = gr.HTML(visible=False, elem_id="message", padding=False)
                picture = gr.Image(label="Answer", interactive=False, elem_id="answer", **plain)
                boxes = gr.Textbox(
                    label="Score, phrase and box", interactive=False, visible=False, max_lines=12, autoscroll=False
                )
                download = gr.DownloadButton("Download these boxes as JSON", size="sm", visible=False)
                rounds = gr.Image(label="Rounds", visible=False, elem_id="rounds", **plain)
            with gr.Column(elem_id="settings"):
                # Its own reset button would return to the first model's threshold.
                threshold = gr.Slider(0, 1, first_threshold, step=0.01, label="Threshold", buttons=[])
                reset = gr.Button("Use the model's own threshold", size="sm")
                extras = gr.CheckboxGroup([_MASKS, _TILES], show_label=False)
                phrases = gr.Textbox(
                    label="Phrases (optional)", info="Find only these words of the sentence, one phrase a line", lines=2
                )
                with gr.Accordion("An example in place of words", open=False):
                    gr.Markdown("Click two opposite corners of a thing. It also serves for your next photograph.")
                    canvas = gr.Image(interactive=False, elem_id="marks", **{**plain, "buttons": []})
                    forget = gr.Button("Forget the examples", size="sm")
                with gr.Accordion("Research baselines", open=False, visible=bool(baselines)):
                    choices = [(each, each) for _, each in tasks]
                    choices += [(f"{each} (research baseline)", each) for each in baselines]
                    model = gr.Radio(choices, value=name, label="Model")

        # Unprocessed inputs, or Gradio would answer an emptied threshold with an error of its own.
        options: dict[str, Any] = {"concurrency_id": "model", "concurrency_limit": 1, "show_progress": "minimal"}
        inputs = [model, photograph, sentence, classes, phrases, threshold, extras, marks]
        outputs = [message, picture, boxes, rounds, download]
        ask: dict[str, Any] = {"fn": answer, "inputs": inputs, "outputs": outputs, "preprocess": False, **options}
        gr.on([button.click, sentence.submit, classes.submit, threshold.change], trigger_mode="always_last", **ask)
        extras.change(**ask)
        photograph.change(Marks.picture, [marks, photograph], canvas, show_progress="hidden")
        marked = canvas.select(mark, [marks, photograph], [marks, canvas, sentence, classes], show_progress="hidden")
        marked.then(**ask | {"fn": answer_marks})
        forget.click(lambda path: (Marks(), Marks().picture(path)), photograph, [marks, canvas])
        drop.upload(lambda path: (None, path), drop, [drop, photograph]).then(**ask)
        # There is no mode to forget: typing into one box empties the other.
        for box, other in ((sentence, classes), (classes, sentence)):
            box.change(None, [box, other], other, js="(own, other) => own ? '' : other")
        task.input(None, task, model, js="chosen => chosen")
        model.change(lambda chosen: None if chosen in baselines else chosen, model, task, show_progress="hidden")
        gr.on([model.change, reset.click], own_threshold, model, threshold, **options).then(**ask)
        for title, each in examples.items():
            each.click(partial(example, title), None, [photograph, sentence, classes, phrases]).then(**ask)
    return page


def serve(page: gr.Blocks, port: int | None = None, open_browser: bool = False) -> str:
    """Start serving on the loopback address, whatever Gradio's environment variables say, and return the address."""
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    _, address, _ = page.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        inbrowser=open_browser,
        prevent_thread_lock=True,
        quiet=True,
        theme=theme,
        footer_links=[],
        css=_CSS,
    )
    return address
