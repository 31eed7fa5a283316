"""Tracks and masks for the answers that `label` has stored. Each pass adds an image's new line to the unfinished file.

A line's `found` holds a `Shape` for each box, as plain data.
"""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mmground.toolkit.inference.postprocessing.cross_class_nms import with_best_class
from mmground.toolkit.inference.progress import PartialFile
from mmground.toolkit.inference.thresholds import Thresholds
from mmground.toolkit.labeling.job import LabelJob, Still
from mmground.utils.images import read_rgb


class Answered(NamedTuple):
    still: Still
    key: str  # of its image
    line: int  # in the unfinished file


def with_tracks(
    inferencer: Any,
    job: LabelJob,
    answered: Sequence[Answered],
    partial: PartialFile,
    least: Thresholds,
    all_labels: bool,
) -> Iterator[Answered]:
    """An object that two classes have found keeps the one whose track scores more in all, so that it never flickers."""
    from mmground.toolkit.inference.postprocessing.tracking import NO_TRACK, Tracker, confirmed, frames_to_confirm

    numbers = itertools.count(1)
    shown = tqdm(answered, desc="Tracks", unit=" frames", disable=not inferencer.show_progress)
    for clip, frames in itertools.groupby(shown, lambda each: each.still.clip):
        assert clip is not None
        tracker, tracked, totals = (
            Tracker(job.rate(clip), itertools.count(1), inferencer.chooses_one),
            [],
            Counter[int](),
        )
        for each in frames:
            found = json.loads(partial.line(each.line))["found"]
            boxes, scores = (np.array([item[key] for item in found], float) for key in ("box", "score"))
            names = [item["name"] for item in found]
            thresholds = np.array([round(least.of(name), 5) for name in names])  # as the scores are
            ids = tracker(read_rgb(each.still.readable), boxes.reshape(-1, 4), scores, thresholds, names).tolist()
            for key, score in zip(ids, scores.tolist(), strict=True):
                totals[key] += score
            tracked.append(((each, ids), ids))
        length = frames_to_confirm(tracker.rate, tracker.follows_one)
        for (each, ids), number_of in confirmed(tracked, length, numbers):
            line = json.loads(partial.line(each.line))
            pairs = list(zip(line["found"], ids, strict=True))
            ranked = [
                {"box": item["box"], "label": item["name"], "score": totals[key], "key": key}
                for item, key in pairs
                if key in number_of
            ]
            kept, taken = (ranked, {}) if all_labels else with_best_class(ranked)
            best = {item["key"] for item in kept}
            untracked = [i["name"] for i, key in pairs if key not in number_of and i["score"] >= least.of(i["name"])]
            line["found"] = [item | {"track_id": number_of[key]} for item, key in pairs if key in best]
            line["repeats"], line["untracked"] = len(ranked) - len(best), 0 if tracker.follows_one else len(untracked)
            line["left_out"] = dict.fromkeys(untracked, NO_TRACK) | taken
            yield each._replace(line=len(partial))
            partial.append("tracked", line)


def with_masks(
    inferencer: Any, answered: Sequence[Answered], partial: PartialFile, line_of: Mapping[str, int]
) -> Iterator[Answered]:
    """`line_of` has the lines of an earlier run by their keys."""
    for each in tqdm(answered, desc="Masks", unit=" images", disable=not inferencer.show_progress):
        key = hashlib.sha256(each.key.encode() + (text := partial.line(each.line))).hexdigest()
        if key not in line_of and (line := json.loads(text))["found"]:
            boxes = [item["box"] for item in line["found"]]
            masks = inferencer.masker.in_tiles(read_rgb(each.still.readable), boxes, line["tile"])
            line["found"] = [item | {"mask": mask} for item, mask in zip(line["found"], masks, strict=True)]
            each = each._replace(line=len(partial))
            partial.append(key, line)
        yield each._replace(line=line_of.get(key, each.line))
