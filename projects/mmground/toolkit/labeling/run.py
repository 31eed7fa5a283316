"""Labelling photographs and videos: the inferencer's steps, with the slow ones saved so that a run can go on."""

import hashlib
import json
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from dataclasses import replace
from itertools import groupby
from os.path import abspath
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmground.errors import GroundingError, ImageError
from mmground.formats.predictions import Predictions, from_line, to_array, to_line
from mmground.pictures.videos import video_writer
from mmground.toolkit.inference.counts import Counts
from mmground.toolkit.inference.options import GOES_ON
from mmground.toolkit.inference.postprocessing.cross_class_nms import with_best_class
from mmground.toolkit.inference.progress import PartialFile, partial_file
from mmground.toolkit.inference.requests import Request
from mmground.toolkit.inference.results import Result
from mmground.toolkit.inference.thresholds import Threshold
from mmground.toolkit.labeling.job import LabelJob
from mmground.visualization.file_names import save_picture

BOXES_AT_ZERO = 300  # of an image, at threshold 0; more only where more reach the model's own threshold


class LabelRun:
    """Labels every image of a job that can be read. The others are listed in `job.faults`.

    Predictions and masks collect in OUT.partial, which is removed once the labels are written. A run with the same
    model, classes and options takes from there those of the images whose bytes are the same.

    Attributes:
        counts: The boxes of each class.
        totals: How many "images" and "boxes" were written, and how many of the images were "resumed" or "capped" at
            `BOXES_AT_ZERO`; and how many boxes were left out as "duplicates" of another class or as "untracked".
    """

    def __init__(
        self, inferencer: Any, job: LabelJob, classes: Mapping[str, str], threshold: Threshold, all_labels: bool
    ) -> None:
        self.inferencer, self.job, self.classes, self.all_labels = inferencer, job, classes, all_labels
        self.threshold, self.thresholds = threshold, inferencer.thresholds(threshold, classes)
        self.counts, self.totals = Counts(), Counter[str]()
        self._default_thresholds = inferencer.thresholds(None, classes)
        # The tracker also needs the boxes that are too weak to be shown.
        share = 1 if not job.steps.track else 0 if inferencer.chooses_one else GOES_ON
        self._saved_thresholds = self.thresholds.times(share)

    def __call__(self, batch_size: int, restart: bool, model_name: str) -> None:
        inferencer, job, steps = self.inferencer, self.job, self.job.steps
        _ = steps.masks and inferencer.masker  # a masker that cannot be loaded shows before the slow work
        tile = inferencer.tile if steps.tile is None else steps.tile
        settings = inferencer.key(), self.classes, self._saved_thresholds, self.all_labels, steps.track, tile
        key, hidden = hashlib.sha256(ascii(settings).encode()).hexdigest(), not inferencer.show_progress
        with partial_file(job.out, key, restart, "label", job.overwrite) as partial, ExitStack() as stack:
            self._saved = _SavedLines(partial)
            frame_stage = stack.enter_context(job.frames.replacing()) if job.frames else job.frame_folder
            listed = job.requests(self.classes, frame_stage)
            requests = list(tqdm(listed, "Reading", unit=" images", leave=False, disable=hidden))
            if requests:
                job.check_copies()
            self.totals["resumed"] = sum(request.photo.key in self._saved for request in requests)

            results = self._predicted(tqdm(requests, unit=" images", disable=hidden), batch_size)
            if steps.track:
                results = self._tracked(results)
            if steps.masks:
                results = map(self._with_masks, results)
            if job.pictures:
                picture_stage = stack.enter_context(job.pictures.replacing())
                results = stack.enter_context(closing(self._drawn(results, picture_stage)))
            images = []
            for result in results:
                self.counts.add_result(result)
                self.totals.update(images=1, boxes=_count(result))
                images.append(job.predicted_image(result))
            if not images:
                raise GroundingError("\n  ".join(["no file could be labelled:", *job.faults]))
            job.write(images, list(self.classes), model_name)

    def _predicted(self, requests: Iterable[Request], batch_size: int) -> Iterator[Result]:
        """The model runs only on the images that are not saved."""
        for is_saved, group in groupby(map(_undecoded, requests), lambda request: request.photo.key in self._saved):
            if is_saved:
                yield from map(self._loaded, group)
            else:
                results = self.inferencer.stream(group, batch_size, self._skip, self.job.steps.tile, self.threshold)
                yield from map(self._selected, results)

    def _skip(self, request: Request, error: GroundingError) -> None:
        if not isinstance(error, ImageError):  # every image would meet it
            raise error
        self.job.note_fault(request, error)

    def _selected(self, result: Result) -> Result:
        """Keep and save the boxes that reach the threshold, of one class for each object."""
        every, text = result.predictions, result.request.text
        every = Predictions(0, to_array(every.boxes), to_array(every.scores), every.spans)
        best = every.take(np.unique(every.phrases(text), return_index=True)[1]).best_first()  # of each class
        reaching = replace(result, predictions=every, thresholds=self._saved_thresholds).thresholded()
        distinct = reaching if self.all_labels or self.job.steps.track else with_best_class(reaching)
        kept = replace(self._capped(distinct), thresholds=self.thresholds, unfiltered=best)
        totals = {
            "duplicates": _count(reaching) - _count(distinct),
            "capped": int(_count(kept) < _count(distinct)),
            "reaching": _count(kept.thresholded()),
        }
        self.totals.update(totals)
        line = {"size": kept.size, "tile": kept.tile, "left_out": kept.left_out, "best": to_line(best)}
        self._saved.add(kept.request.photo.key, {**to_line(kept.predictions), **line, "totals": totals})
        return kept

    def _capped(self, result: Result) -> Result:
        """At threshold 0, the best `BOXES_AT_ZERO` boxes, or all that reach the model's threshold."""
        if result.thresholds.default > 0:
            return result
        found, usual = result.predictions, replace(result, thresholds=self._default_thresholds).box_thresholds()
        count = max(BOXES_AT_ZERO, int(((found.scores >= usual) & (usual > 0)).sum()))
        names = found.phrases(result.request.text)[count:]
        causes = dict.fromkeys(names, f"that box is not among its image's best {count}")
        return replace(result, predictions=found.take(slice(count)), left_out={**causes, **result.left_out})

    def _loaded(self, request: Request) -> Result:
        """What `_selected` returned for this image."""
        line = self._saved[request.photo.key]
        self.totals.update(line["totals"])
        result = Result(request, from_line(0, line), {"ori_shape": line["size"][::-1]}, self.thresholds, line["tile"])
        return replace(result, unfiltered=from_line(0, line["best"]), left_out=line["left_out"])

    def _tracked(self, results: Iterable[Result]) -> Iterator[Result]:
        """An object that two classes find keeps the one whose track scores more in all, so that it never flickers."""
        from mmground.toolkit.inference.postprocessing.tracking import tracked

        follows_one, frames, track_scores = self.inferencer.chooses_one, list[Result](), Counter[int]()
        for result in tracked(results, follows_one):
            found: Any = result.predictions
            track_scores.update(dict(zip(found.track_ids, found.scores, strict=True)))
            frames.append(replace(result, request=_undecoded(result.request)))
        self.totals["untracked"] = 0 if follows_one else self.totals["reaching"] - sum(map(_count, frames))
        for result in frames:
            found = result.predictions
            ranks = np.array([track_scores[key] for key in found.track_ids])
            kept = result if self.all_labels else with_best_class(result, ranks)
            self.totals["duplicates"] += _count(result) - _count(kept)
            yield replace(kept, request=_undecoded(kept.request))

    def _with_masks(self, result: Result) -> Result:
        key = hashlib.sha256(result.request.photo.key.encode() + result.predictions.boxes.tobytes()).hexdigest()
        if key in self._saved:
            return replace(result, predictions=replace(result.predictions, masks=self._saved[key]["masks"]))
        result = self.inferencer.with_masks(result)
        self._saved.add(key, {"masks": result.predictions.masks})
        return result

    def _drawn(self, results: Iterable[Result], folder: Path) -> Generator[Result, None, None]:
        """Write a picture of each photograph, and a video of each clip, as the results pass."""
        names = self.job.picture_names
        for clip, of_clip in groupby(results, lambda result: result.request.clip):
            with video_writer(folder / names[abspath(str(clip.path))], clip.rate) if clip else nullcontext() as add:
                for result in of_clip:
                    if add:
                        add(result.draw())
                    else:
                        save_picture(result.draw(steady=True), folder / names[abspath(result.request.photo.name)])
                    yield result


class _SavedLines:
    """The lines of the unfinished file, by key."""

    def __init__(self, partial: PartialFile) -> None:
        self._partial, self._numbers = partial, {key: number for number, key in enumerate(partial.resume())}

    def __contains__(self, key: str) -> bool:
        return key in self._numbers

    def __getitem__(self, key: str) -> dict[str, Any]:
        return json.loads(self._partial.line(self._numbers[key]))

    def add(self, key: str, line: dict[str, Any]) -> None:
        self._numbers[key] = len(self._partial)
        self._partial.append(key, line)


def _count(result: Result) -> int:
    return len(result.predictions.scores)


def _undecoded(request: Request) -> Request:
    """A copy that does not share the decoded pixels, so that a list of requests holds none."""
    photo = copy(request.photo)
    vars(photo).pop("rgb", None)
    return replace(request, photo=photo)
