"""The pictures of `panels` behind mmengine's visualiser interface."""

from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import VISUALIZERS
from mmdet.structures import DetDataSample
from mmdet.visualization import DetLocalVisualizer
from mmengine.dist import master_only

from mmground.formats.limits import DEFAULT_THRESHOLD
from mmground.formats.predictions import Predictions
from mmground.spans import given_phrases
from mmground.visualization.file_names import picture_name, save_picture


def draw_sample(
    image: np.ndarray,
    sample: DetDataSample,
    draw_gt: bool = True,
    draw_pred: bool = True,
    threshold: float = DEFAULT_THRESHOLD,
) -> np.ndarray:
    """Ground truth beside prediction, for an RGB image in the frame of the sample's boxes."""
    from mmground.visualization.panels import draw_panels, prediction_panel, truth_panel  # most runs never draw

    panels, phrases = [], given_phrases(sample) or [[(0, len(sample.text))]]
    if draw_gt and "bboxes" in sample.get("gt_instances", ()):
        truth = sample.gt_instances
        labels = truth.labels.tolist() if given_phrases(sample) else [0] * len(truth)
        panels.append(truth_panel(truth.bboxes, labels, phrases, "Ground truth"))
    if draw_pred and "pred_instances" in sample:
        every = Predictions.from_instances(sample.get("img_id", 0), sample.pred_instances).with_spans(phrases)
        panels.append(prediction_panel(every.reaching(threshold).best_first(), every, threshold, "Prediction"))
    return draw_panels(image.clip(0, 255).astype(np.uint8), sample.text, panels or [truth_panel([], [], [])])


@VISUALIZERS.register_module()
class GroundingVisualizer(DetLocalVisualizer):
    """Draws the caption under the image, with each phrase and its boxes in one colour.

    A sample without a `text` is drawn as `DetLocalVisualizer` draws it. mmdet's tools name a picture after its
    image, so each further caption of that image gets a name with its words.
    """

    def __init__(self, name: str = "visualizer", *args: Any, **kwargs: Any) -> None:
        super().__init__(name, *args, **kwargs)
        self._first_samples: dict[Path, tuple[str, Any, str]] = {}

    def _path(self, path: Path, sample: DetDataSample) -> Path:
        identity = (sample.text, sample.get("img_id"), str(sample.get("img_path")))
        if path.name != Path(identity[2]).name or self._first_samples.setdefault(path, identity) == identity:
            return path
        return path.with_name(picture_name(path.stem, *identity, suffix=path.suffix))

    @master_only
    def add_datasample(
        self,
        name: str,
        image: np.ndarray,
        data_sample: DetDataSample | None = None,
        draw_gt: bool = True,
        draw_pred: bool = True,
        show: bool = False,
        wait_time: float = 0,
        out_file: str | None = None,
        pred_score_thr: float = DEFAULT_THRESHOLD,
        step: int = 0,
    ) -> None:
        """Draw a sample on its RGB image, and write it to `out_file` or else to the back ends."""
        if data_sample is None or not isinstance(data_sample.get("text"), str):
            options = (draw_gt, draw_pred, show, wait_time, out_file, pred_score_thr, step)
            super().add_datasample(name, image, data_sample, *options)
            return
        picture = draw_sample(image, data_sample, draw_gt, draw_pred, pred_score_thr)
        self.set_image(picture)
        if show:
            self.show(picture, win_name=name, wait_time=wait_time)
        if out_file is None:
            self.add_image(name, picture, step)
        else:
            save_picture(picture, self._path(Path(out_file), data_sample))
