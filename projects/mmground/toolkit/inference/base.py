"""What an inferencer does around its network: batches, bad files, pictures and plain results. It needs no torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from mmground.errors import GroundingError
from mmground.formats.class_lists import Classes, read_classes, with_known_prompts
from mmground.formats.predictions import to_array
from mmground.spans import given_phrases, phrase_text
from mmground.toolkit.inference.candidates import with_boxes
from mmground.toolkit.inference.class_names import restore_names, text_with_prompts, with_prompts
from mmground.toolkit.inference.frames import OnBad, by_frame, in_frame_order
from mmground.toolkit.inference.gallery import Gallery
from mmground.toolkit.inference.options import FRAME_RATE, PostProcessing
from mmground.toolkit.inference.postprocessing.merging import columns_of, keep_rows, set_columns, with_nms
from mmground.toolkit.inference.postprocessing.tile_merger import TILED_NMS, Tile, auto_side, check_tile
from mmground.toolkit.inference.postprocessing.tiled_inference import ask_prompts, ask_tiles
from mmground.toolkit.inference.requests import Request, make_requests
from mmground.toolkit.inference.results import describe, draw_answer, masked_rows, shown_findings, shown_rows
from mmground.toolkit.inference.thresholds import Threshold, Thresholds, check_threshold, settle
from mmground.utils.files import PathLike
from mmground.visualization.detections import predicted_spans, rounds_of
from mmground.visualization.rounds import draw_rounds

if TYPE_CHECKING:
    from mmground.toolkit.inference.postprocessing.masks import Masker


class Inferencer:
    """A subclass gives `forward`, from a batch of requests to samples with `pred_instances`."""

    score_threshold: float
    classes: dict[str, str] | None  # those that it asks by default
    class_thresholds: Mapping[str, float] = {}
    nms_thresholds: Mapping[str, float] = {}  # the overlap from which two boxes of a tuned class are one object
    tile: Tile = 0  # in which it asks classes
    input_side = 800
    rounds = show_progress = chooses_one = False
    forward: Any
    identity: Any  # tells its pictures from another model's

    @property
    def known_classes(self) -> Mapping[str, str]:
        """Every class of the model, with the prompt by which its name is asked."""
        return self.classes or {}

    def __call__(
        self,
        inputs: Any,
        texts: Any = None,
        phrases: Any = None,
        *,
        classes: Classes | None = None,
        examples: Any = None,
        candidates: Any = None,
        threshold: Threshold = None,
        tile: Tile = None,
        masks: bool = False,
        track: bool = False,
        every: int = 1,
        frame_rate: float = FRAME_RATE,
        batch_size: int = 8,
        channel_order: str = "rgb",
        out_dir: PathLike | None = None,
        crops: bool = False,
        overwrite: bool = False,
        return_vis: bool = False,
        return_datasamples: bool = False,
    ) -> dict[str, list[Any]]:
        """Answer each (image, text) pair.

        Args:
            inputs: A path, a numpy array or a PIL image; a list of them; or a folder. A video's path stands for its
                frames.
            texts: One text for all images; several for one image; or a text or a list of texts for each image.
            phrases: The phrases to ground, for all texts, or a list of them for each. A phrase is its words, a list
                of (start, end) characters, or `dict(text=..., occurrence=2)`.
            classes: In place of texts: names, a mapping from names to prompts, or a file of names. Each is asked by
                itself. A model folder's own classes are the default, and their names stand for their prompts.
            examples: Labelled images whose things are to be found. The last ones are remembered from call to call.
            candidates: For one image, another detector's (N, 4) xyxy boxes, among which `resc-open` then chooses.
            threshold: Leave out the boxes that score lower. 0 gives every box. A mapping sets those of some classes,
                and under "*" that of all others. The default is the model's `class_thresholds` for its tuned classes,
                and its `score_threshold` for every other word.
            tile: Also ask tiles of this side in pixels, for small things; "auto" chooses one, and 0 asks none. The
                default is a model folder's own side for classes, and else 0.
            masks: Give each box a `mask`, as COCO's compressed RLE.
            track: Give each box of a video a `track_id`. Other images are then taken as frames, folder by folder.
                Ids hold within one call, so a single image is refused; `frames` takes them one by one.
            every: Answer one of so many frames, or images of a folder.
            frame_rate: Of images that are taken as frames, per second.
            batch_size: How many pairs run together. It changes no result.
            channel_order: Of arrays: "rgb", or "bgr" for those of OpenCV and mmcv.
            out_dir: Write a picture for each pair there; for a video, a drawn video.
            crops: Also write each thing there, as a PNG file that is transparent outside its mask.
            overwrite: Replace a picture in `out_dir` even if it was changed after it was written.
            return_vis: Return the pictures as RGB arrays.
            return_datasamples: Return mmdet's `DetDataSample`s in place of plain data.

        Returns:
            Lists with an item for each pair, image by image. `predictions` holds objects of the predictions format.
            `visualization` holds the pictures and `files` their paths, when asked for; with `rounds`, so do
            `rounds_visualization` and `rounds_files`. With `crops`, `crop_files` holds lists of paths.
        """
        steps = PostProcessing(tile, masks, track, every, frame_rate)
        if examples is not None:
            options: Any = {"classes": classes, "threshold": threshold, "batch_size": batch_size, "out_dir": out_dir}
            options |= {"channel_order": channel_order, "overwrite": overwrite, "return_vis": return_vis}
            options |= {"crops": crops, "candidates": candidates, **vars(steps)}
            return self._with_examples(examples)(
                inputs, texts, phrases, return_datasamples=return_datasamples, **options
            )
        results: dict[str, list[Any]] = {"predictions": [], "visualization": [], "files": []}
        if self.rounds:
            results.update(rounds_visualization=[], rounds_files=[])
        if crops and out_dir is None:
            raise GroundingError("`crops` are written to `out_dir`; give one")
        requests = self._requests(inputs, texts, phrases, classes, threshold, channel_order, track or every > 1)
        requests = requests if candidates is None else with_boxes(requests, candidates)
        with nullcontext() if out_dir is None else Gallery(out_dir, overwrite) as gallery:
            answers = self.answers(requests, steps, threshold, batch_size, gallery=gallery)
            for request, sample in tqdm(answers, unit=" texts", disable=not self.show_progress):
                for kind, picture in (
                    self.visualize(request, sample, threshold).items() if return_vis or gallery else ()
                ):
                    prefix = "" if kind == "answer" else f"{kind}_"
                    if return_vis:
                        results[f"{prefix}visualization"].append(picture)
                    if gallery:
                        results[f"{prefix}files"].append(str(gallery.add(request, picture, kind)))
                if crops and gallery:
                    paths = gallery.add_crops(request, shown_findings(sample, self.thresholds_of(sample, threshold)))
                    results.setdefault("crop_files", []).append(list(map(str, paths)))
                results["predictions"].append(self.postprocess(sample, threshold, return_datasamples))
        return results

    def frames(
        self,
        source: Any,
        text: str | None = None,
        phrases: Any = None,
        *,
        classes: Classes | None = None,
        threshold: Threshold = None,
        batch_size: int = 1,
        channel_order: str = "rgb",
        **steps: Any,
    ) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """Yield each frame as an RGB array with its result, reading only a batch ahead and keeping none.

        With `track`, a video, a folder or a list is read up to three frames further, to confirm tracks.

        Args:
            source: A video's path, a folder of frames, or any iterable of images, such as a camera's endless one.
            text, phrases, classes, threshold, batch_size, channel_order: As in a call.
            steps: `tile`, `masks`, `track`, `every` and `frame_rate`, as in a call.
        """
        chosen, is_many = (
            PostProcessing(**steps),
            isinstance(source, Iterable) and not isinstance(source, (str, np.ndarray)),
        )
        requests = self._requests(iter(source) if is_many else source, text, phrases, classes, threshold, channel_order)
        is_live = is_many and not isinstance(source, Sequence) and not isinstance(text, (list, tuple))
        answers = self.answers(requests, chosen, threshold, batch_size, as_frames=True, is_live=is_live)
        return ((request.photo.rgb, self.postprocess(sample, threshold)) for request, sample in answers)

    def _requests(
        self, inputs: Any, texts: Any, phrases: Any, classes: Any, threshold: Any, order: str, are_frames: bool = True
    ) -> Iterator[Request]:
        classes = self.classes if texts is None and classes is None else classes
        classes = None if classes is None else read_classes(classes)
        check_threshold(threshold, classes)
        return make_requests(in_frame_order(inputs) if are_frames else inputs, texts, phrases, order, classes)

    def _with_examples(self, examples: Any) -> "Inferencer":
        raise GroundingError("an export cannot learn from examples; teach its model, save that, and export it")

    def answers(
        self,
        requests: Iterable[Request],
        steps: PostProcessing,
        threshold: Threshold = None,
        batch_size: int = 8,
        on_bad: OnBad = None,
        gallery: Gallery | None = None,
        as_frames: bool = False,
        is_live: bool = False,
    ) -> Iterator[tuple[Request, Any]]:
        """`stream` with every step: a video's frames, then tiles, tracks and masks.

        A `gallery` is asked beforehand whether it can take the pictures. `as_frames` numbers images as `track` does.
        `is_live` says that no frame may wait for later ones.
        """
        masker = self.masker if steps.masks else None
        if steps.track:
            from mmground.toolkit.inference.postprocessing.tracking import several_frames, tracked

            requests = requests if is_live else several_frames(requests)
        requests = by_frame(requests, steps, on_bad, as_frames or steps.track)
        if gallery:
            gallery.model = self.identity
            requests = gallery.checking(requests, ["answer", *["rounds"] * self.rounds])
        answers = self.stream(requests, batch_size, on_bad, steps.tile)
        if steps.track:
            answers = tracked(answers, lambda sample: self.thresholds_of(sample, threshold), self.chooses_one, is_live)
        for request, sample in answers:
            if masker:
                self.add_masks(request, sample, masked_rows(sample, self.thresholds_of(sample, threshold)))
            yield request, sample

    @cached_property
    def masker(self) -> "Masker":
        """The model of the masks, which is loaded when it is first needed."""
        from mmground.toolkit.inference.postprocessing.masks import Masker

        return Masker(**self._masker_options())

    def _masker_options(self) -> dict[str, Any]:
        return {}

    def add_masks(self, request: Request, sample: Any, rows: np.ndarray) -> None:
        """Give an answer `masks`: an RLE for these predictions, and None for the others."""
        instances = sample.pred_instances
        found = self.masker.in_tiles(request.photo.rgb, to_array(instances.bboxes)[rows], sample.get("tile", 0))
        of_row = dict(zip(rows.tolist(), found, strict=True))
        instances.set_field([of_row.get(row) for row in range(len(instances.scores))], "masks")

    def stream(
        self, requests: Iterable[Request], batch_size: int = 8, on_bad: OnBad = None, tile: Tile = None
    ) -> Iterator[tuple[Request, Any]]:
        """Each request with its answer, in order, holding one batch at a time. Keep an image's requests together.

        An answer's `img_id` is its position, unless the request's `metainfo` gives one. With `on_bad`, a request that
        cannot be answered is handed to it with the error, and the others go on. `tile` is as in a call.
        """
        check_tile(self.tile if tile is None else tile)

        def tiling(request: Request) -> tuple[Tile, Any]:
            """An image with tiles is a batch by itself."""
            side = tile if tile is not None else self.tile if "class_prompts" in request.metainfo else 0
            return side, request.photo if side else None

        position = 0
        runs = groupby(requests, tiling) if tile or (tile is None and self.tile) else [((0, None), requests)]
        for (side, _), run in runs:
            for batch in self.preprocess(run, batch_size):
                for request, sample in self._answers(batch, side, batch_size, on_bad):
                    if sample is not None:
                        sample.set_field(request.metainfo.get("img_id", position), "img_id", field_type="metainfo")
                        yield request, sample
                    position += 1

    def _answers(self, batch: list[Request], tile: Tile, at_once: int, on_bad: OnBad) -> Iterator[tuple[Request, Any]]:
        known = self.known_classes
        asked = [with_prompts(request, known) for request in batch] if known else batch
        try:
            if tile:
                height, width = batch[0].photo.rgb.shape[:2]
                side = auto_side(width, height, self.input_side) if tile == "auto" else int(tile)
                tuned = {known.get(name, name) for name in self.class_thresholds}
                samples = ask_tiles(partial(ask_prompts, self.forward), asked, side, at_once, self.chooses_one, tuned)
            else:
                samples = ask_prompts(self.forward, asked)
        except GroundingError as error:
            if on_bad is None:
                raise
            if len(batch) > 1:
                yield from (pair for request in batch for pair in self._answers([request], tile, at_once, on_bad))
                return
            on_bad(batch[0], error)
            yield batch[0], None
            return
        for request, sample in zip(batch, samples, strict=True):
            restore_names(request, sample, known)
            self._suppress_duplicates(sample, tile)
            yield request, sample

    def _suppress_duplicates(self, sample: Any, tile: Tile) -> None:
        """NMS for the tuned classes. In tiles of another side than its own, a class takes parts for objects."""
        is_untried = sample.get("tile") and tile != self.tile
        limits = dict.fromkeys(self.class_thresholds, TILED_NMS) if is_untried else self.nms_thresholds
        if limits and (settled := self._settled(None, 1, limits, self._asked(sample, True))).named:
            set_columns(sample, with_nms(columns_of(sample), lambda spans: settled.of(phrase_text(sample.text, spans))))

    def preprocess(self, inputs: Iterable[Request], batch_size: int = 8) -> Iterator[list[Request]]:
        """Batches of requests. Their images are read later, and only where the cache lacks them."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise GroundingError(f"the batch size must be a whole number from 1, not {batch_size!r}")
        remaining = iter(inputs)
        while batch := list(islice(remaining, batch_size)):
            yield batch

    def thresholds(self, given: Threshold, asked: Mapping[str, str]) -> Thresholds:
        """The least scores of the `asked` names, each with its prompt: those that were given, or the model's own."""
        return self._settled(given, self.score_threshold, self.class_thresholds, asked)

    def _settled(
        self, given: Threshold, default: float, tuned: Mapping[str, float], asked: Mapping[str, str]
    ) -> Thresholds:
        known = self.known_classes
        by_prompt = {known.get(name, name): value for name, value in tuned.items()}
        return settle(given, default, by_prompt, with_known_prompts(asked, known))

    def thresholds_of(self, sample: Any, given: Threshold = None) -> Thresholds:
        """The least scores of an answer's classes or phrases."""
        return self.thresholds(given, self._asked(sample, bool(self.class_thresholds) or isinstance(given, Mapping)))

    def _asked(self, sample: Any, with_found: bool) -> dict[str, str]:
        """An answer's classes or given phrases, and perhaps those that the model found, each with its prompt."""
        names = [phrase_text(sample.text, spans) for spans in given_phrases(sample)]
        if prompts := sample.get("class_prompts"):
            return dict(zip(names, prompts, strict=True))
        found = [phrase_text(sample.text, spans) for spans in predicted_spans(sample)] if with_found else []
        return {name: text_with_prompts(name, self.known_classes) for name in dict.fromkeys([*names, *found])}

    def visualize(self, request: Request, sample: Any, threshold: Threshold = None) -> dict[str, np.ndarray]:
        """RGB pictures by their kind: `answer`, and `rounds` where the inferencer keeps them."""
        pictures = {"answer": draw_answer(request.photo.rgb, sample, self.thresholds_of(sample, threshold))}
        if self.rounds:
            pictures["rounds"] = draw_rounds(request.photo.rgb, rounds_of(sample))
        return pictures

    def postprocess(self, sample: Any, threshold: Threshold = None, return_datasample: bool = False) -> Any:
        """An answer as plain data, or the sample, without the boxes under the threshold."""
        thresholds = self.thresholds_of(sample, threshold)
        if not return_datasample:
            return describe(sample, thresholds)
        keep_rows(sample, shown_rows(sample, thresholds))
        return sample
