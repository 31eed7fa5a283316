"""The same number for a thing from frame to frame, by BoT-SORT (Aharon et al., 2022) from the `trackers` package."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from supervision import Detections
from trackers import CMC, BIoU, BoTSORTTracker, CMCConfig

from mmground.formats.records import rows_by_key
from mmground.runtime.queries import Query
from mmground.runtime.thresholds import Thresholds
from mmground.spans import phrase_text
from mmground.steps.merging import best_scores, columns_of, keep_rows, phrase_ends
from mmground.steps.options import GOES_ON

_SECONDS_LOST = 1.0  # for which a hidden thing keeps its number
_BUFFER = 0.3  # of a box's sides: it is widened so for matching, which keeps small and fast things (Yang et al., 2023)
_IOU, _FOLLOWED_IOU = 0.25, 0.45  # the least of a match; one thing is sought among boxes that may be of nothing
_MOTION_SIDE = 480  # the camera's motion is estimated on frames of at most this size
# Models score on scales of their own, so the tracker is told only how a score stands to the threshold.
_STARTS, _SURE, _WEAK = 0.9, 0.8, 0.5


class Tracker:
    """The things of one clip.

    Args:
        rate: Of the frames that it is given, per second.
        numbers: Those of new tracks. Clips may share them.
        follows_one: Each phrase names one thing, which is followed even once the words fit another better.
    """

    def __init__(self, rate: float, numbers: Iterator[int], follows_one: bool = False) -> None:
        self.rate, self.numbers, self.follows_one = rate, numbers, follows_one
        self._of_phrase: dict[Hashable, tuple[BoTSORTTracker, dict[int, int]]] = {}
        self._camera, self._frames = CMC(CMCConfig(method="orb", downscale=1)), 0

    def __call__(
        self, rgb: np.ndarray, boxes: np.ndarray, scores: np.ndarray, least: np.ndarray, phrases: Sequence[Hashable]
    ) -> np.ndarray:
        """The track of each box of the next frame, or 0. `least` has each box's threshold.

        A thing that enters gets its track in the second of two frames in a row, so that a flicker gets none.
        """
        ids, rows_of = np.zeros(len(scores), int), rows_by_key(phrases)
        motion = self._motion(rgb, boxes[self._levels(scores, least) > 0])
        has_area: Any = (boxes[:, 2:] > boxes[:, :2]).all(1)
        for phrase in dict.fromkeys([*self._of_phrase, *rows_of]):
            rows: Any = np.array([row for row in rows_of.get(phrase, ()) if has_area[row]], int)
            if phrase not in self._of_phrase:
                if not (scores[rows] >= least[rows]).any():
                    continue
                self._of_phrase[phrase] = self._new_tracker(), {}
            tracker, numbers = self._of_phrase[phrase]
            CMC.apply_batch(motion, tracker.tracks)
            levels = self._levels(scores[rows], least[rows])
            rows, levels = rows[levels > 0], levels[levels > 0]
            found: Any = tracker.update(Detections(boxes[rows], confidence=levels, data={"row": rows}))
            pairs = zip(found.data.get("row", ()), found.tracker_id.tolist(), strict=True)
            matched = {int(row): own for row, own in pairs if own >= 0}
            if self.follows_one:
                followed: set[int | None] = {
                    track.tracker_id for track in tracker.tracks if track.tracker_id in numbers
                }
                if not followed and len(rows) and scores[best := rows[scores[rows].argmax()]] >= least[best]:
                    followed = {matched.get(best)}
                matched = {row: own for row, own in matched.items() if own in followed}
            for row, own in matched.items():
                ids[row] = numbers[own] = numbers.get(own) or next(self.numbers)
            if not tracker.tracks:
                del self._of_phrase[phrase]
        self._frames += 1
        return ids if self.follows_one else ids * (scores >= least)

    def _levels(self, scores: np.ndarray, least: np.ndarray) -> np.ndarray:
        """Where one thing is followed, its rivals are tracked too, or its track would pass to one that hides it."""
        is_shown = (scores >= least) | self.follows_one
        return np.where(is_shown, _STARTS + 0.1 * scores, _WEAK * (scores >= GOES_ON * least))

    def _new_tracker(self) -> BoTSORTTracker:
        return BoTSORTTracker(
            lost_track_buffer=round(30 * max(_SECONDS_LOST, 2 / self.rate)),
            frame_rate=self.rate,
            track_activation_threshold=_STARTS,
            high_conf_det_threshold=_SURE,
            instant_first_frame_activation=self.follows_one or not self._frames,
            enable_cmc=False,  # one estimate serves all phrases
            iou=BIoU(0 if self.follows_one else _BUFFER),
            minimum_iou_threshold_first_assoc=_SURE * (_FOLLOWED_IOU if self.follows_one else _IOU),
        )

    def _motion(self, rgb: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """The camera's (2, 3) affine motion since the last frame, from what lies outside the things' boxes."""
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1) < rgb.shape[0] * rgb.shape[1] / 2]
        factor = -(-max(rgb.shape) // _MOTION_SIDE)
        small = np.ascontiguousarray(np.asarray(Image.fromarray(rgb).reduce(factor))[..., ::-1])
        with mock.patch.object(logging.getLogger(CMC.__module__), "disabled", True):  # it warns at each plain frame
            return self._camera.estimate(small, boxes / factor + (-4, -4, 4, 4)) * (1, 1, factor)


def tracked(
    answers: Iterable[tuple[Query, Any]], thresholds_of: Callable[[Any], Thresholds], follows_one: bool
) -> Iterator[tuple[Query, Any]]:
    """The answers of frames, each left with the boxes that belong to a track, and with their `track_ids`."""
    numbers = itertools.count(1)
    for clip, own in itertools.groupby(answers, lambda answer: answer[0].clip):
        assert clip is not None
        trackers: defaultdict[int, Tracker] = defaultdict(partial(Tracker, clip.rate, numbers, follows_one))
        for _, of_frame in itertools.groupby(own, lambda answer: answer[0].photo):
            for place, (query, sample) in enumerate(of_frame):
                columns, thresholds = columns_of(sample), thresholds_of(sample)
                least = np.array([thresholds.of(phrase_text(query.text, spans)) for spans in columns["spans"]])
                found = columns["bboxes"], columns["scores"], least, phrase_ends(columns["spans"])
                ids = trackers[place](query.photo.rgb, *found)
                sample.set_field(best_scores(sample), "best_scores", field_type="metainfo")
                keep_rows(sample, rows := np.flatnonzero(ids))
                sample.pred_instances.set_field(ids[rows], "track_ids")
                yield query, sample
