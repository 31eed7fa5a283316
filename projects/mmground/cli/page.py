"""The local page of `mmground demo`. It needs the `demo` extra."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import gradio as gr

from mmground.apis.inferencer import GroundingInferencer
from mmground.apis.results import describe, draw_answer
from mmground.cli.summary import summarise
from mmground.errors import GroundingError
from mmground.pictures import draw_rounds
from mmground.runtime.queries import make_queries
from mmground.visualization.findings import rounds_of


def build_page(models: Sequence[str], load: Callable[[str], GroundingInferencer]) -> gr.Blocks:
    """A page for the named models. The first is loaded now, and the others when they are chosen.

    What the user typed comes back only in text boxes and pictures: Gradio reads its Markdown and toasts as HTML.
    """
    load = cache(load)
    first_threshold = load(models[0]).score_threshold

    def answer(model: str, image: str | None, text: str, phrases: str, threshold: float) -> tuple[Any, str, Any]:
        hidden = gr.update(value=None, visible=False)
        if image is None or not (text or "").strip():
            return None, "Add a photograph and type a sentence.", hidden
        try:
            inferencer = load(model)
            given = [line for line in (phrases or "").splitlines() if line.strip()]
            ((query, sample),) = inferencer.stream(make_queries(image, text, given))
            picture = draw_answer(query.photo.rgb, sample, threshold, threshold)
            lines = summarise(describe(sample, threshold if given else None, threshold), threshold)
        except GroundingError as error:
            return None, str(error).replace(image, "the photograph"), hidden
        if "word_attention" not in sample.pred_instances:
            return picture, "\n".join(lines), hidden
        return picture, "\n".join(lines), gr.update(value=draw_rounds(query.photo.rgb, rounds_of(sample)), visible=True)

    def own_threshold(model: str) -> Any:
        try:
            return load(model).score_threshold
        except GroundingError:  # `answer` reports it
            return gr.skip()

    with gr.Blocks(title="mmground", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gr.Markdown("# mmground\nDrop a photograph and describe it. Each phrase and its boxes share a colour.")
        with gr.Row():
            with gr.Column(scale=2):
                # With `image_mode=None` the file arrives unchanged, and is read as `mmground infer` reads it.
                image = gr.Image(
                    label="Photograph", type="filepath", image_mode=None, sources=["upload", "clipboard"], height=280
                )
                text = gr.Textbox(label="Sentence", placeholder="A man throws a ball to two dogs.", max_lines=1)
                phrases = gr.Textbox(
                    label="Phrases (optional)", info="Words of the sentence, one phrase a line", lines=2
                )
                model = gr.Radio(list(models), value=models[0], label="Model")
                threshold = gr.Slider(0, 1, first_threshold, step=0.01, label="Threshold")
                button = gr.Button("Find", variant="primary")
            with gr.Column(scale=3):
                plain: dict[str, Any] = {"format": "png", "show_label": False, "buttons": ["download", "fullscreen"]}
                picture = gr.Image(label="Answer", interactive=False, elem_id="answer", **plain)
                boxes = gr.Textbox(label="Score, box and phrase", interactive=False, max_lines=12)
                rounds = gr.Image(label="Rounds", visible=False, elem_id="rounds", **plain)

        one_at_a_time: dict[str, Any] = {"concurrency_id": "model", "concurrency_limit": 1}
        inputs, outputs = [model, image, text, phrases, threshold], [picture, boxes, rounds]
        triggers = [button.click, text.submit, image.change, threshold.change]
        gr.on(triggers, answer, inputs, outputs, trigger_mode="always_last", show_progress="minimal", **one_at_a_time)
        model.change(own_threshold, model, threshold, **one_at_a_time).then(answer, inputs, outputs, **one_at_a_time)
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
    )
    return address
