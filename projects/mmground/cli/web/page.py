"""The local page of `mmground demo`. It needs the `demo` extra."""

import importlib.util
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from mmground.apis.inferencer import GroundingInferencer
from mmground.apis.results import describe, draw_answer
from mmground.cli.summary import summarise
from mmground.errors import GroundingError, GroundingWarning
from mmground.images import read_rgb
from mmground.pictures import draw_rounds
from mmground.pictures.findings import rounds_of
from mmground.pictures.panels import scaled
from mmground.runtime.queries import make_queries
from mmground.spans import find_all

SENTENCE, CLASSES = "A sentence", "A list of classes"
# scikit-image's photographs, which are in the public domain or under CC0.
EXAMPLES = {
    "Astronaut": ("astronaut.png", SENTENCE, "A smiling woman in an orange suit sits behind a black helmet."),
    "Coffee": ("coffee.png", CLASSES, "cup, spoon, saucer, laptop"),
    "Cat": ("chelsea.png", SENTENCE, "the eye on the left"),
}
ABOUT = (
    "A box is [x1, y1, x2, y2] in pixels from the top left corner of the photograph as a viewer shows it. A score is "
    "from 0 to 1. A span is a half-open range of the text's characters."
)


def _answer(
    inferencer: GroundingInferencer, path: str, mode: str, text: str, phrases: str, threshold: float
) -> tuple[Any, ...]:
    """The picture, the lines, the picture of the rounds or None, and the file to download."""
    if mode == CLASSES:
        queries = make_queries(
            path, None, classes=[name.partition("=")[::2] for name in re.split("[,\n]", text) if name.strip()]
        )
    else:
        given = [[span] for line in phrases.splitlines() if line.strip() for span in find_all(text, line)]
        queries = make_queries(path, text, given)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GroundingWarning)
        ((query, sample),) = inferencer.stream(queries)
    lines = [f"Note: {each.message}" for each in caught if each.category is GroundingWarning]
    lines += summarise(describe(sample, threshold), max(sample.pred_instances.scores.tolist(), default=None))
    file = Path(tempfile.mkdtemp(dir=get_upload_folder()), "boxes.json")
    result = {
        "about": ABOUT,
        "threshold": threshold,
        **describe(sample, threshold),
        "image": Path(path).name,
    }
    file.write_text(json.dumps(result, indent=1))
    rounds = draw_rounds(query.photo.rgb, rounds_of(sample)) if "word_attention" in sample.pred_instances else None
    return draw_answer(query.photo.rgb, sample, threshold), "\n".join(lines), rounds, str(file)


def build_page(models: Sequence[str], load: Callable[[str], GroundingInferencer]) -> gr.Blocks:
    """A page for the named models. The first is loaded now, and the others when they are chosen.

    Gradio never opens the photograph, so that a bad file gets our message. What the user typed comes back only in text
    boxes and pictures: Gradio reads its Markdown and toasts as HTML.
    """
    load = cache(load)
    first_threshold = load(models[0]).score_threshold
    os.makedirs(get_upload_folder(), exist_ok=True)

    def say(message: str, picture: Any = None) -> tuple[Any, ...]:
        return picture, message, gr.update(value=None, visible=False), gr.update(interactive=False)

    def answer(model: str, path: str | None, mode: str, text: str, phrases: str, threshold: Any) -> Any:
        if type(threshold) not in (int, float) or not 0 <= threshold <= 1:  # its field is being edited
            return gr.skip()
        if path is None or not os.path.isfile(path):
            return say(
                "Add a photograph and type a sentence."
                if path is None
                else "The upload has expired; add the photograph again."
            )
        try:
            if not (text or "").strip():
                rgb = read_rgb(path)
                return say("Now type a sentence, or some classes.", scaled(rgb, min(1, 1280 / max(rgb.shape))))
            picture, lines, rounds, file = _answer(load(model), path, mode, text, phrases or "", threshold)
        except GroundingError as error:
            return say(str(error).replace(path, "the photograph"), gr.skip())
        return (
            picture,
            lines,
            gr.update(value=rounds, visible=rounds is not None),
            gr.update(value=file, interactive=True),
        )

    def take(upload: str, model: str, earlier: str | None, *others: Any) -> Any:
        """A file that is no photograph leaves the earlier one and its answer as they are."""
        try:
            read_rgb(upload, Path(upload).name)
        except GroundingError as error:
            return None, earlier, gr.skip(), str(error), gr.skip(), gr.skip()
        answered = answer(model, upload, *others)
        return None, upload, *(answered if isinstance(answered, tuple) else [answered] * 4)

    def own_threshold(model: str) -> Any:
        try:
            return load(model).score_threshold
        except GroundingError:  # `answer` reports it
            return gr.skip()

    def example(name: str) -> tuple[str, ...]:
        file, mode, text = EXAMPLES[name]
        return os.path.join(importlib.import_module("skimage.data").data_dir, file), mode, text, ""

    with gr.Blocks(title="mmground", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gr.Markdown("**mmground.** Drop a photograph and describe it. Each phrase and its boxes share a colour.")
        photograph = gr.State(None)
        with gr.Row():
            with gr.Column(scale=2):
                drop = gr.File(label="Photograph", height=110, elem_id="drop")
                with gr.Row():
                    shown = EXAMPLES if importlib.util.find_spec("skimage") else {}
                    examples = {name: gr.Button(name, size="sm", min_width=60) for name in shown}
                mode = gr.Radio([SENTENCE, CLASSES], value=SENTENCE, show_label=False)
                text = gr.Textbox(
                    label="Sentence", placeholder="A man throws a ball. Or classes: cat, dog", max_lines=1
                )
                button = gr.Button("Find", variant="primary")
                # Its own reset button would return to the first model's threshold.
                threshold = gr.Slider(0, 1, first_threshold, step=0.01, label="Threshold", buttons=[])
                reset = gr.Button("Use the model's own threshold", size="sm")
                model = gr.Radio(list(models), value=models[0], label="Model")
                phrases = gr.Textbox(
                    label="Phrases (optional)", info="Words of the sentence, one phrase a line", lines=2
                )
            with gr.Column(scale=3):
                plain: dict[str, Any] = {"format": "png", "show_label": False, "buttons": ["download", "fullscreen"]}
                picture = gr.Image(label="Answer", interactive=False, elem_id="answer", height=460, **plain)
                boxes = gr.Textbox(
                    label="Score, box and phrase", interactive=False, lines=4, max_lines=4, autoscroll=False
                )
                download = gr.DownloadButton("Download the boxes as JSON", size="sm", interactive=False)
                rounds = gr.Image(label="Rounds", visible=False, elem_id="rounds", **plain)

        # Unprocessed inputs, or Gradio would answer an emptied threshold with an error of its own.
        options: dict[str, Any] = {"concurrency_id": "model", "concurrency_limit": 1, "show_progress": "minimal"}
        inputs, outputs = [model, photograph, mode, text, phrases, threshold], [picture, boxes, rounds, download]
        ask: dict[str, Any] = {"fn": answer, "inputs": inputs, "outputs": outputs, "preprocess": False, **options}
        gr.on([button.click, text.submit, threshold.change], trigger_mode="always_last", **ask)
        uploaded = gr.State(None)
        drop.upload(lambda path: path, drop, uploaded).then(
            take, [uploaded, *inputs], [drop, photograph, *outputs], preprocess=False, **options
        )
        mode.change(lambda mode: gr.update(label="Classes" if mode == CLASSES else "Sentence"), mode, text)
        gr.on([model.change, reset.click], own_threshold, model, threshold, **options).then(**ask)
        for name, each in examples.items():
            each.click(partial(example, name), None, [photograph, mode, text, phrases]).then(**ask)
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
        css="#drop .wrap {font-size: small; min-height: 0}",
    )
    return address
