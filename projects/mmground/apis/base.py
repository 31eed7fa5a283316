"""What an inferencer does around its network: batches, bad files, pictures and plain results. It needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmground.apis.results import describe, draw_answer
from mmground.errors import GroundingError
from mmground.files import PathLike
from mmground.formats.class_lists import Classes, read_classes
from mmground.outputs import Output
from mmground.pictures import draw_rounds, picture_name, save_picture
from mmground.pictures.findings import predicted_spans, rounds_of
from mmground.runtime.queries import Query, make_queries
from mmground.runtime.thresholds import Threshold, Thresholds, check_threshold, settle
from mmground.spans import given_phrases, phrase_text


class Inferencer:
    """A subclass gives `forward`, from a batch of queries to samples with `pred_instances`."""

    score_threshold: float
    classes: dict[str, str] | None
    class_thresholds: Mapping[str, float] = {}
    rounds = show_progress = False
    forward: Any
    _identity: Any  # tells its pictures from another model's

    def __call__(
        self,
        inputs: Any,
        texts: Any = None,
        phrases: Any = None,
        *,
        classes: Classes | None = None,
        examples: Any = None,
        threshold: Threshold = None,
        batch_size: int = 8,
        channel_order: str = "rgb",
        out_dir: PathLike | None = None,
        overwrite: bool = False,
        return_vis: bool = False,
        return_datasamples: bool = False,
    ) -> dict[str, list[Any]]:
        """Answer each (image, text) pair.

        Args:
            inputs: A path, a numpy array or a PIL image; a list of them; or a folder.
            texts: One text for all images; several for one image; or a text or a list of texts for each image.
            phrases: The phrases to ground, for all texts, or a list of them for each. A phrase is its words, a list
                of (start, end) characters, or `dict(text=..., occurrence=2)`.
            classes: In place of texts: names, a mapping from names to prompts, or a file of names. Each is asked by
                itself. A model folder's own classes are the default.
            examples: Labelled images whose things are to be found. The last ones are remembered from call to call.
            threshold: Leave out the boxes that score lower. 0 gives every box. A mapping sets those of some classes,
                and under "*" that of all others. The default is the model's `class_thresholds` for its tuned classes,
                and its `score_threshold` for every other word.
            batch_size: How many pairs run together. It changes no result.
            channel_order: Of arrays: "rgb", or "bgr" for those of OpenCV and mmcv.
            out_dir: Write a picture for each pair there.
            overwrite: Replace a picture in `out_dir` even if it was changed after it was written.
            return_vis: Return the pictures as RGB arrays.
            return_datasamples: Return mmdet's `DetDataSample`s in place of plain data.

        Returns:
            Lists with an item for each pair, image by image. `predictions` holds objects of the predictions format.
            `visualization` holds the pictures and `files` their paths, when asked for; with `rounds`, so do
            `rounds_visualization` and `rounds_files`.
        """
        if examples is not None:
            options: Any = {"classes": classes, "threshold": threshold, "batch_size": batch_size, "out_dir": out_dir}
            options |= {"channel_order": channel_order, "overwrite": overwrite, "return_vis": return_vis}
            return self._with_examples(examples)(
                inputs, texts, phrases, return_datasamples=return_datasamples, **options
            )
        results: dict[str, list[Any]] = {"predictions": [], "visualization": [], "files": []}
        if self.rounds:
            results.update(rounds_visualization=[], rounds_files=[])
        classes = self.classes if texts is None and classes is None else classes
        classes = None if classes is None else read_classes(classes)
        check_threshold(threshold, classes)
        queries, output = (
            make_queries(inputs, texts, phrases, channel_order, classes),
            picture_folder(out_dir, overwrite),
        )
        answers = self.stream(self.checking(queries, output) if output else queries, batch_size)
        for query, sample in tqdm(answers, unit=" texts", disable=not self.show_progress):
            if return_vis or output:
                for kind, picture in self.visualize(query, sample, threshold).items():
                    prefix = "" if kind == "answer" else f"{kind}_"
                    if return_vis:
                        results[f"{prefix}visualization"].append(picture)
                    if output:
                        results[f"{prefix}files"].append(str(self.save(picture, output, query, kind)))
            results["predictions"].append(self.postprocess(sample, threshold, return_datasamples))
        return results

    def _with_examples(self, examples: Any) -> "Inferencer":
        raise GroundingError("an export cannot learn from examples; teach its model, save that, and export it")

    def stream(
        self,
        queries: Iterable[Query],
        batch_size: int = 8,
        on_bad: Callable[[Query, GroundingError], None] | None = None,
    ) -> Iterator[tuple[Query, Any]]:
        """Each query with its answer, in order, holding one batch at a time. Keep an image's queries together.

        An answer's `img_id` is its position, unless the query's `metainfo` gives one. With `on_bad`, a query that
        cannot be answered is handed to it with the error, and the others go on.
        """
        position = 0
        for batch in self.preprocess(queries, batch_size):
            for query, sample in self._answers(batch, on_bad):
                if sample is not None:
                    sample.set_field(query.metainfo.get("img_id", position), "img_id", field_type="metainfo")
                    yield query, sample
                position += 1

    def _answers(self, batch: list[Query], on_bad: Any) -> Iterator[tuple[Query, Any]]:
        try:
            samples: list[Any] = self.forward(batch)
        except GroundingError as error:
            if on_bad is None:
                raise
            if len(batch) > 1:
                yield from (pair for query in batch for pair in self._answers([query], on_bad))
                return
            on_bad(batch[0], error)
            samples = [None]
        yield from zip(batch, samples, strict=True)

    def preprocess(self, inputs: Iterable[Query], batch_size: int = 8) -> Iterator[list[Query]]:
        """Batches of queries. Their images are read later, and only where the cache lacks them."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise GroundingError(f"the batch size must be a whole number from 1, not {batch_size!r}")
        remaining = iter(inputs)
        while batch := list(islice(remaining, batch_size)):
            yield batch

    def thresholds(self, given: Threshold, asked: Mapping[str, str]) -> Thresholds:
        """The least scores of the `asked` names, each with its prompt: those that were given, or the model's own."""
        own = {(self.classes or {}).get(name, name): value for name, value in self.class_thresholds.items()}
        return settle(given, self.score_threshold, own, asked)

    def thresholds_of(self, sample: Any, given: Threshold = None) -> Thresholds:
        """The least scores of an answer's classes or phrases."""
        names = [phrase_text(sample.text, spans) for spans in given_phrases(sample)]
        if prompts := sample.get("class_prompts"):
            return self.thresholds(given, dict(zip(names, prompts, strict=True)))
        if self.class_thresholds or isinstance(given, Mapping):
            names += [phrase_text(sample.text, spans) for spans in predicted_spans(sample)]
        return self.thresholds(given, {name: name for name in names})

    def visualize(self, query: Query, sample: Any, threshold: Threshold = None) -> dict[str, np.ndarray]:
        """RGB pictures by their kind: `answer`, and `rounds` where the inferencer keeps them."""
        pictures = {"answer": draw_answer(query.photo.rgb, sample, self.thresholds_of(sample, threshold))}
        if self.rounds:
            pictures["rounds"] = draw_rounds(query.photo.rgb, rounds_of(sample))
        return pictures

    def postprocess(self, sample: Any, threshold: Threshold = None, return_datasample: bool = False) -> Any:
        """An answer as plain data, or the sample, without the boxes under the threshold."""
        thresholds = self.thresholds_of(sample, threshold)
        if not return_datasample:
            return describe(sample, thresholds)
        scores = sample.pred_instances.scores.cpu().double()  # Apple's GPUs have no float64
        least = [thresholds.default]
        if thresholds.named:  # a detector of one's own may give boxes and scores alone
            least = [thresholds.of(phrase_text(sample.text, spans)) for spans in predicted_spans(sample)]
        sample.pred_instances = sample.pred_instances[scores >= scores.new_tensor(least)]
        return sample

    def checking(self, queries: Iterable[Query], output: Output) -> Iterator[Query]:
        """The queries, each once it is known that its pictures may be written."""
        for query in queries:
            try:
                names = [self._picture_name(query, kind) for kind in ("answer", *["rounds"] * self.rounds)]
            except GroundingError:  # a bad image, which `stream` reports
                names = []
            output.check(names)
            yield query

    def save(self, picture: np.ndarray, output: Output, query: Query, kind: str = "answer") -> Path:
        """Add a picture to a folder from `picture_folder`."""
        with output.adding(name := self._picture_name(query, kind)) as path:
            save_picture(picture, path)
        return output.path / name

    def _picture_name(self, query: Query, kind: str) -> str:
        """A name that no other image, question or model gets."""
        label = Path(query.photo.path).stem if query.photo.path else "image"
        question = [[list(span) for span in spans] for spans in query.phrases], query.metainfo.get("class_prompts")
        suffix = ".jpg" if kind == "answer" else f".{kind}.jpg"
        return picture_name(label, query.text, query.photo.key, question, self._identity, kind, suffix=suffix)


def picture_folder(folder: PathLike | None, overwrite: bool = False) -> Output | None:
    """The folder in which the pictures of the command and of Python's calls collect."""
    return None if folder is None else Output.collection(folder, "infer", overwrite)
