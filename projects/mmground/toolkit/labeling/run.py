"""Labelling folders of photographs and videos with a list of classes."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmground.errors import GroundingError
from mmground.formats.class_lists import class_caption
from mmground.formats.labelling.common import LabelledImage, Shape
from mmground.pictures.videos import is_video, video_writer
from mmground.toolkit.inference.counts import Counts
from mmground.toolkit.inference.options import GOES_ON
from mmground.toolkit.inference.postprocessing.cross_class_nms import with_best_class
from mmground.toolkit.inference.postprocessing.merging import best_scores
from mmground.toolkit.inference.progress import PartialFile, partial_file
from mmground.toolkit.inference.requests import Photo, Request, class_query
from mmground.toolkit.inference.results import describe
from mmground.toolkit.inference.thresholds import Threshold, Thresholds, check_threshold
from mmground.toolkit.labeling.job import LabelJob, Still
from mmground.toolkit.labeling.steps import Answered, with_masks, with_tracks
from mmground.toolkit.labeling.writers import WRITERS, Labels
from mmground.utils.files import relative_path
from mmground.utils.images import read_rgb
from mmground.visualization.file_names import save_picture
from mmground.visualization.panels import Finding, Panel, draw_panels

BOXES_AT_ZERO = 300  # of an image, at threshold 0; more only where more reach the model's own threshold
_LISTED_CLASSES = 20  # under a picture; of a longer list, only those with a box


@dataclass
class LabelReport:
    images: int = 0
    boxes: int = 0
    resumed: int = 0  # images that an earlier run had answered
    repeats: int = 0  # boxes left out, since their object has a better class
    untracked: int = 0  # boxes left out, since they belong to no confirmed track
    capped: int = 0  # images that had more than `BOXES_AT_ZERO`
    counts: Counts = field(default_factory=Counts)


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
    steps, least = job.steps, inferencer.thresholds(threshold, classes)
    kept = least.times(1 if not steps.track else 0 if inferencer.chooses_one else GOES_ON)
    tile = inferencer.tile if steps.tile is None else steps.tile
    _ = steps.masks and inferencer.masker  # one that cannot be loaded shows before the slow work
    settings = (inferencer.key(), dict(classes), kept, all_labels or steps.track, tile)
    key = hashlib.sha256(ascii(settings).encode()).hexdigest()
    with partial_file(job.out, key, restart, "label", job.overwrite) as partial, ExitStack() as stack:
        line_of = {key: number for number, key in enumerate(partial.resume())}
        earlier, stills = len(partial), list[tuple[Still, str]]()
        frame_stage = stack.enter_context(job.frames.replacing()) if job.frames else job.frame_folder

        usual = inferencer.thresholds(None, classes)

        def unanswered() -> Iterator[Request]:
            total = None if steps.every > 1 or any(map(is_video, job.files)) else len(job.files)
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

        def skip(request: Request, error: GroundingError) -> None:
            if request.photo.name not in str(error):  # a fault of the classes, which every image would meet
                raise error
            job.faults.append(str(error))

        for request, sample in inferencer.stream(unanswered(), batch_size, skip, tile):
            line_of[request.photo.key] = len(partial)
            line = _answer(describe(sample, kept), usual, all_labels or steps.track)
            best = {name: float(f"{score:.5g}") for name, score in best_scores(sample).items()}
            partial.append(request.photo.key, line | {"best": best})

        answered = [Answered(still, key, line_of[key]) for still, key in stills if key in line_of]
        if not answered:
            raise GroundingError("\n  ".join(["no file could be labelled:", *job.faults]))
        resumed = sum(each.line < earlier for each in answered)
        if steps.track:
            answered = list(with_tracks(inferencer, job, answered, partial, least, all_labels))
        if steps.masks:
            answered = list(with_masks(inferencer, answered, partial, line_of))
        labels = _labels(job, answered, partial, list(classes), model_name)
        if job.pictures:
            _draw(job, stack.enter_context(job.pictures.replacing()), [each.still for each in answered], labels)
        with job.labels.replacing() as path:
            WRITERS[job.format](labels, path)
        return _report(partial, answered, list(classes), resumed)


def _answer(result: Mapping[str, Any], usual: Thresholds, all_labels: bool) -> dict[str, Any]:
    """An image's line in the unfinished file. `usual` are the model's thresholds."""
    found = result["predictions"]
    kept, left_out = (found, {}) if all_labels else with_best_class(found)
    count = len(kept)
    if result["threshold"] == 0:
        count = max(BOXES_AT_ZERO, sum(item["score"] >= usual.of(item["label"]) > 0 for item in kept))
    capped = {item["label"]: f"that box is not among its image's best {count}" for item in kept[count:]}
    return {
        "size": [result["width"], result["height"]],
        "tile": result.get("tile", 0),
        "found": [
            {"name": item["label"], "box": [round(side, 2) for side in item["box"]], "score": round(item["score"], 5)}
            for item in kept[:count]
        ],
        "repeats": len(found) - len(kept),
        "is_capped": bool(capped),
        "left_out": capped | left_out,
    }


def _report(partial: PartialFile, answered: Sequence[Answered], names: list[str], resumed: int) -> LabelReport:
    report = LabelReport(images=len(answered), resumed=resumed)
    for line in (json.loads(partial.line(each.line)) for each in answered):
        report.boxes += len(line["found"])
        report.repeats += line["repeats"]
        report.untracked += line.get("untracked", 0)
        report.capped += line["is_capped"]
        found = [(item["name"], item.get("track_id")) for item in line["found"]]
        report.counts.add(names, found, line["best"], left_out=line.get("left_out"))
    return report


def _labels(job: LabelJob, answered: Sequence[Answered], partial: PartialFile, names: list[str], model: str) -> Labels:
    has_photographs = any(not is_video(each.still.source) for each in answered)
    folder = (job.root if has_photographs else job.frame_folder).resolve()
    frames = job.frame_folder.resolve()

    def image(each: Answered) -> LabelledImage:
        still, line = each.still, json.loads(partial.line(each.line))
        path = frames / still.path.name if is_video(still.source) else folder / still.path.relative_to(job.root)
        places = str(path), relative_path(path, folder), str(still.readable)
        shapes = [Shape(**item) for item in line["found"]]
        return LabelledImage(*places, tuple(line["size"]), shapes, frame=still.frame, time=still.time)

    way = relative_path(folder, job.out.parent.resolve())
    splits = {copy.name: copy.parent.name for copy in job.out.glob("images/*/*")}
    return Labels(
        lambda: map(image, answered), names, way, model, job.storage, job.is_one_clip, job.steps.track, splits
    )


def _draw(job: LabelJob, folder: Path, stills: Sequence[Still], labels: Labels) -> None:
    def picture(image: LabelledImage) -> np.ndarray:
        is_short = len(labels.classes) <= _LISTED_CLASSES
        shown = labels.classes if is_short else sorted({shape.name for shape in image.shapes})
        text, phrases = class_caption(shown)
        findings = [
            Finding(phrases[shown.index(shape.name)], shape.box, shape.score, mask=shape.mask, track_id=shape.track_id)
            for shape in image.shapes
        ]
        return draw_panels(read_rgb(image.path), text, [Panel([*findings, *map(Finding, phrases)])])  # steady colours

    for clip, pairs in itertools.groupby(zip(stills, labels.images(), strict=True), lambda pair: pair[0].clip):
        with nullcontext() if clip is None else video_writer(folder / job.picture_names[clip], job.rate(clip)) as add:
            for still, image in pairs:
                if add:
                    add(picture(image))
                else:
                    save_picture(picture(image), folder / job.picture_names[still.source])
