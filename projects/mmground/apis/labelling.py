"""Labelling folders of photographs and videos with a list of classes."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmground.apis.label_job import LabelJob, Still, is_video
from mmground.apis.progress import PartialFile, partial_file
from mmground.errors import GroundingError
from mmground.files import relative_path
from mmground.formats.class_lists import class_caption
from mmground.formats.labelling.common import LabelledImage, Shape
from mmground.formats.labelling.writers import WRITERS, Labels
from mmground.images import read_rgb
from mmground.pictures import Finding, Panel, draw_panels, save_picture
from mmground.pictures.videos import frame_rate, write_video
from mmground.runtime.queries import Photo, Query, class_query
from mmground.runtime.thresholds import Threshold, Thresholds, check_threshold
from mmground.steps.best_class import with_best_class

BOXES_AT_ZERO = 300  # of an image, at threshold 0; more only where more reach the model's own threshold
_LISTED_CLASSES = 20  # under a picture; of a longer list, only those with a box


@dataclass
class LabelReport:
    images: int = 0
    boxes: int = 0
    resumed: int = 0  # images that an earlier run had answered
    repeats: int = 0  # boxes left out, since their object has a better class
    capped: int = 0  # images that had more than `BOXES_AT_ZERO`


def label(
    inferencer: Any,
    job: LabelJob,
    classes: Mapping[str, str],
    threshold: Threshold = None,
    batch_size: int = 4,
    restart: bool = False,
    model_name: str = "mmground",
    all_labels: bool = False,
) -> LabelReport:
    """Label every image that can be read, then write the labels. The others are listed in `job.faults`.

    Answers collect in OUT.partial. A run with the same model, classes and options takes from there those of the
    images whose bytes are the same, and the file is removed once the labels are written.
    """
    check_threshold(threshold, classes)
    settings = (inferencer.key(), dict(classes), inferencer.thresholds(threshold, classes), all_labels)
    key = hashlib.sha256(ascii(settings).encode()).hexdigest()
    with partial_file(job.out, key, restart, "label", job.overwrite) as partial, ExitStack() as stack:
        line_of = {key: number for number, key in enumerate(partial.resume())}
        earlier, stills = len(partial), list[tuple[Still, str]]()
        frame_stage = stack.enter_context(job.frames.replacing()) if job.frames else job.frame_folder

        own = inferencer.thresholds(None, classes)

        def unanswered() -> Iterator[Query]:
            total = None if any(map(is_video, job.files)) else len(job.files)
            hidden = not inferencer.show_progress
            for still in tqdm(job.stills(frame_stage), total=total, unit=" images", disable=hidden):
                photo = Photo(still.readable)
                try:
                    stills.append((still, photo.key))
                except GroundingError as error:
                    job.faults.append(str(error))
                    continue
                if photo.key not in line_of:
                    yield class_query(photo, classes)

        def skip(query: Query, error: GroundingError) -> None:
            if query.photo.name not in str(error):  # a fault of the classes, which every image would meet
                raise error
            job.faults.append(str(error))

        for query, sample in inferencer.stream(unanswered(), batch_size, skip):
            line_of[query.photo.key] = len(partial)
            result = inferencer.postprocess(sample, threshold)
            partial.append(query.photo.key, _answer(result, own, all_labels))

        answered = [(still, line_of[key]) for still, key in stills if key in line_of]
        if not answered:
            raise GroundingError("\n  ".join(["no file could be labelled:", *job.faults]))
        labels = _labels(job, answered, partial, list(classes), model_name)
        if job.pictures:
            _draw(job, stack.enter_context(job.pictures.replacing()), [still for still, _ in answered], labels)
        with job.labels.replacing() as path:
            WRITERS[job.format](labels, path)
        return _report(partial, [number for _, number in answered], earlier)


def _answer(result: Mapping[str, Any], own: Thresholds, all_labels: bool) -> dict[str, Any]:
    """An image's line in the unfinished file."""
    found = result["predictions"]
    kept = found if all_labels else list(with_best_class(found))
    count = len(kept)
    if result["threshold"] == 0:
        count = max(BOXES_AT_ZERO, sum(item["score"] >= own.of(item["label"]) > 0 for item in kept))
    return {
        "size": [result["width"], result["height"]],
        "found": [(i["label"], [round(side, 2) for side in i["box"]], round(i["score"], 5)) for i in kept[:count]],
        "repeats": len(found) - len(kept),
        "is_capped": len(kept) > count,
    }


def _report(partial: PartialFile, numbers: Sequence[int], earlier: int) -> LabelReport:
    report = LabelReport(images=len(numbers), resumed=sum(number < earlier for number in numbers))
    for line in map(json.loads, map(partial.line, numbers)):
        report.boxes += len(line["found"])
        report.repeats += line["repeats"]
        report.capped += line["is_capped"]
    return report


def _labels(
    job: LabelJob, answered: Sequence[tuple[Still, int]], partial: PartialFile, names: list[str], model: str
) -> Labels:
    has_photographs = any(not is_video(still.source) for still, _ in answered)
    folder = (job.root if has_photographs else job.frame_folder).resolve()
    frames = job.frame_folder.resolve()

    def image(still: Still, number: int) -> LabelledImage:
        line = json.loads(partial.line(number))
        path = frames / still.path.name if is_video(still.source) else folder / still.path.relative_to(job.root)
        shapes = [Shape(name, box, score=score) for name, box, score in line["found"]]
        return LabelledImage(str(path), relative_path(path, folder), str(still.readable), tuple(line["size"]), shapes)

    way = relative_path(folder, job.out.parent.resolve())
    numbers = [still.frame for still, _ in answered if still.frame is not None and len(job.files) == 1]
    return Labels(lambda: itertools.starmap(image, answered), names, way, model, job.storage, numbers)


def _draw(job: LabelJob, folder: Path, stills: Sequence[Still], labels: Labels) -> None:
    def picture(image: LabelledImage) -> np.ndarray:
        is_short = len(labels.classes) <= _LISTED_CLASSES
        shown = labels.classes if is_short else sorted({shape.name for shape in image.shapes})
        text, phrases = class_caption(shown)
        findings = [Finding(phrases[shown.index(shape.name)], shape.box, shape.score) for shape in image.shapes]
        return draw_panels(read_rgb(image.path), text, [Panel([*findings, *map(Finding, phrases)])])  # steady colours

    for source, group in itertools.groupby(zip(stills, labels.images(), strict=True), lambda pair: pair[0].source):
        pictures, target = (picture(image) for _, image in group), folder / job.picture_names[source]
        if is_video(source):
            write_video(target, pictures, max(frame_rate(source) / job.every, 1))
        else:
            save_picture(next(pictures), target)
