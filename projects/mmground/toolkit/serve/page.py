"""The local page of `mmground demo`. It needs the `demo` extra."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gradio as gr

from mmground.errors import GroundingError
from mmground.toolkit.serve.handler import EXPIRED, MASKS, TILES, PageHandler, data_url
from mmground.toolkit.serve.marks import Mark, Point, clicked, marked_picture

# scikit-image's photographs, which are in the public domain or under CC0, each with a sentence or with classes.
EXAMPLES = {
    "Astronaut": ("astronaut.png", "A smiling woman in an orange suit sits behind a black helmet.", ""),
    "Coffee": ("coffee.png", "", "cup, spoon, saucer, laptop"),
    "Cat": ("chelsea.png", "the eye on the left", ""),
}
_DAY = 24 * 3600  # seconds for which uploads and pictures are kept
# A change of the slider is the user's choice, unless its field is being retyped or it only follows a result.
_CHOOSE = """(shown, chosen, applied) =>
  shown === null || (!chosen && shown === applied) ? chosen : String(Math.min(Math.max(shown, 0), 1))"""
# The settings stand under the prompt on a wide screen, and under the result on a phone.
_CSS = """
#parts {display: grid; grid-template: "question result" auto "settings result" 1fr / minmax(0, 2fr) minmax(0, 3fr)}
#question {grid-area: question} #result {grid-area: result} #settings {grid-area: settings}
#parts > div {min-width: 0 !important}
#drop .wrap {font-size: small; min-height: 0}
#answer img {max-height: 460px}
#parts .html-container {padding: 0}
#phrases:has(:disabled) {opacity: 0.4}
#message p {margin: 0; padding: 8px 12px; border-left: 4px solid #d97706; background: #fef3c7; color: #451a03}
#download a {display: block; padding: 6px; border-radius: 6px; text-align: center; text-decoration: none;
  background: var(--button-secondary-background-fill); color: var(--button-secondary-text-color)}
#examples img {display: inline; height: 64px; margin: 0 6px 0 0; border-radius: 4px}
.gradio-container {overflow: clip !important}
@media (min-width: 721px) {#result {position: sticky; top: 8px; align-self: start}}
@media (max-width: 720px) {
  #parts {grid-template: "question" "result" "settings" / minmax(0, 1fr)}
  #parts, #parts > div {gap: 8px}
  #drop, #drop > button {height: 44px !important} #drop .icon-wrap, #drop label {display: none}
  #drop .wrap {flex-direction: row; gap: 4px; padding: 0}
  #answer img {max-height: 42vh}
}
"""


def _marking(path: str | None, marks: tuple[Mark, ...], corner: Point | None = None) -> tuple[Any, ...]:
    """A photograph, the examples and a first corner; then the picture to click on, and the examples' thumbnails."""
    strip = "".join(f'<img alt="A marked example" src="{data_url("image/png", mark.thumbnail)}">' for mark in marks)
    return path, marks, corner, marked_picture(path, marks, corner), gr.update(value=strip, visible=bool(marks))


def _edited(path: str, marks: tuple[Mark, ...], corner: Point | None, changed: bool = True) -> tuple[Any, ...]:
    """`_marking`, and whether the examples are in use. A first corner leaves that as it is."""
    use = gr.update(value=bool(marks), visible=bool(marks)) if changed else gr.skip()
    return *_marking(path, marks, corner), use


def _click(path: str, marks: tuple[Mark, ...], corner: Point | None, click: gr.SelectData) -> tuple[Any, ...]:
    try:
        made = clicked(path, corner, *click.index)
    except GroundingError:
        raise gr.Error(EXPIRED, print_exception=False) from None
    return _edited(path, (*marks, made), None) if isinstance(made, Mark) else _edited(path, marks, made, False)


def _undo(path: str, marks: tuple[Mark, ...], corner: Point | None) -> tuple[Any, ...]:
    return _edited(path, marks, None, False) if corner else _edited(path, marks[:-1], None)


def _sample(title: str, marks: tuple[Mark, ...]) -> tuple[Any, ...]:
    file, *question = EXAMPLES[title]
    path = os.path.join(importlib.import_module("skimage.data").data_dir, file)
    return *_marking(path, marks), False, *question, ""


def build_page(name: str, load: Callable[[str], Any], baselines: Sequence[str] = ()) -> gr.Blocks:
    """A page for a model, which is loaded now. The baselines are loaded when chosen.

    Gradio never opens the photograph, so that a bad file gets our message. What the user typed comes back only in text
    boxes, in pictures and escaped: Gradio reads its Markdown and toasts as HTML.
    """
    predictor = PageHandler(name, load, baselines)
    first_threshold = predictor.load(name).score_threshold

    with gr.Blocks(title="mmground", analytics_enabled=False, delete_cache=(3600, _DAY)) as page:
        gr.Markdown("**mmground** finds the things you name.")
        photograph, marks, corner = gr.State(None), gr.State(()), gr.State(None)
        with gr.Row(elem_id="parts"):
            with gr.Column(elem_id="question"):
                drop = gr.File(label="Photograph", height=110, elem_id="drop")
                with gr.Row():
                    offered = EXAMPLES if importlib.util.find_spec("skimage") else {}
                    samples = {title: gr.Button(title, size="sm", min_width=60) for title in offered}
                sentence = gr.Textbox(label="Sentence", placeholder="A man throws a ball.", max_lines=1)
                # With more than one line, a pasted column keeps its line breaks.
                classes = gr.Textbox(label="Or classes", placeholder="cat, dog, traffic light", lines=1, max_lines=3)
                use_marks = gr.Checkbox(label="Find things like these examples, in place of the words", visible=False)
                thumbnails = gr.HTML(visible=False, elem_id="examples", padding=False)
                button = gr.Button("Find", variant="primary", elem_id="find")
            with gr.Column(elem_id="result"):
                plain: dict[str, Any] = {"format": "png", "show_label": False, "buttons": ["download", "fullscreen"]}
                message = gr.HTML(visible=False, elem_id="message", padding=False)
                picture = gr.Image(label="Answer", interactive=False, elem_id="answer", **plain)
                boxes = gr.Textbox(
                    label="Score, phrase and box", interactive=False, visible=False, max_lines=12, autoscroll=False
                )
                download = gr.HTML(visible=False, elem_id="download", padding=False)
                rounds = gr.Image(label="Rounds", visible=False, elem_id="rounds", **plain)
            with gr.Column(elem_id="settings"):
                # Its own reset button would return to the first model's threshold.
                slider = gr.Slider(0, 1, first_threshold, step=0.01, label="Threshold", buttons=[], interactive=True)
                reset = gr.Button("Use the model's own threshold", size="sm")
                extras = gr.CheckboxGroup([MASKS, TILES], value=[], show_label=False)
                phrases = gr.Textbox(
                    label="Phrases (optional)",
                    info="Find only these words of the sentence, one phrase a line",
                    lines=2,
                    elem_id="phrases",
                )
                with gr.Accordion("An example in place of words", open=False):
                    gr.Markdown("Click two opposite corners of a thing. You can add more, also in other photographs.")
                    canvas = gr.Image(interactive=False, elem_id="marks", **{**plain, "buttons": []})
                    with gr.Row():
                        undo = gr.Button("Undo", size="sm", min_width=60)
                        forget = gr.Button("Forget the examples", size="sm")
                with gr.Accordion("Research baselines", open=False, visible=bool(baselines)):
                    choices = [(name, name), *((f"{each} (research baseline)", each) for each in baselines)]
                    model = gr.Radio(choices, value=name, label="Model")
        # The threshold that the user chose, as text since a Number cannot start empty; and that of the last result.
        chosen, applied = gr.Textbox(visible="hidden"), gr.Number(first_threshold, visible="hidden")

        # One event runs the model. If it is triggered while it runs, it runs once more, on the fields as they are then.
        # It writes to no field, so it cannot overwrite what the user did in the meantime.
        changes = [field.change for field in (model, marks, chosen, extras)]
        gr.on(
            [button.click, sentence.submit, classes.submit, use_marks.input, *changes],
            predictor.predict,
            [model, photograph, sentence, classes, phrases, chosen, extras, marks, use_marks],
            [message, picture, boxes, rounds, download, applied],
            trigger_mode="always_last",
            concurrency_limit=1,
            show_progress="minimal",
        )

        # Edits of the photograph and the examples have a queue of their own, which drops none and keeps their order.
        edit: dict[str, Any] = {"concurrency_id": "edits", "trigger_mode": "multiple", "show_progress": "hidden"}
        state, find = [photograph, marks, corner], "() => document.getElementById('find').click()"
        marking = [*state, canvas, thumbnails]
        canvas.select(_click, state, [*marking, use_marks], **edit)
        undo.click(_undo, state, [*marking, use_marks], **edit)
        forget.click(lambda path: _edited(path, (), None), photograph, [*marking, use_marks], **edit)
        added = drop.upload(lambda *given: (*_marking(*given), None), [drop, marks], [*marking, drop], **edit)
        added.then(None, js=find)
        for title, each in samples.items():
            filled = [*marking, use_marks, sentence, classes, phrases]
            each.click(partial(_sample, title), marks, filled, **edit).then(None, js=find)

        # The rest runs in the browser, at once. The slider follows the result until the user moves it.
        thresholds = [slider, chosen, applied]
        # Only when that changes: following every result could undo a move that the user made in the same moment.
        applied.change(None, thresholds, slider, js="(shown, chosen, applied) => chosen ? shown : applied")
        slider.change(None, thresholds, chosen, js=_CHOOSE)
        gr.on([reset.click, model.change, use_marks.change], None, applied, [chosen, slider], js="at => ['', at]")
        # There is no mode to forget: typing into one box empties the other, and sets the examples aside.
        for box, other in ((sentence, classes), (classes, sentence)):
            box.change(None, [box, other], other, js="(typed, other) => typed ? '' : other")
        without_words = "(sentence, classes, examples) => !sentence && !classes && !!examples"
        gr.on([sentence.change, classes.change], None, [sentence, classes, thumbnails], use_marks, js=without_words)
        for_sentences = "(classes, examples) => ({__type__: 'update', interactive: !classes && !examples})"
        gr.on([classes.change, use_marks.change], None, [classes, use_marks], phrases, js=for_sentences)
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
