"""Pictures from validation and test runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmground.errors import GroundingError
from mmground.formats.limits import DEFAULT_THRESHOLD
from mmground.utils.images import read_rgb
from mmground.visualization.file_names import picture_name, save_picture
from mmground.visualization.visualizer import draw_sample


@HOOKS.register_module()
@dataclass(eq=False)
class CaptionVisualizationHook(Hook):
    """mmdet's `DetVisualizationHook` for captions: a picture for each sample, and not for each image.

    Args:
        draw: Draw at all. `--show` and `--show-dir` set it.
        interval: In validation, draw the first sample of every so many batches. They are the same each time.
        score_thr: The default is the config's `score_threshold`.
        show, wait_time: Show each picture in a window, for so many seconds.
        test_out_dir: Where every rank writes a test run's pictures; a relative path is under the run's log folder.
            Without it, those of the first rank go to the visualiser's back ends.
    """

    draw: bool = False
    interval: int = 50
    score_thr: float | None = None
    show: bool = False
    wait_time: float = 0.0
    test_out_dir: str | None = None
    _count = 0

    def __post_init__(self) -> None:
        if self.interval < 1:
            raise GroundingError(f"CaptionVisualizationHook: interval must be at least 1, not {self.interval}")

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Sequence[DetDataSample] = ()
    ) -> None:
        if self.draw and batch_idx % self.interval == 0 and get_rank() == 0:
            # A run that only validates has no training loop, and asking for its iteration would build one.
            step = runner.message_hub.get_info("iter", 0)
            self._add(runner, f"val_{batch_idx}", outputs[0], step)

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Sequence[DetDataSample] = ()
    ) -> None:
        for sample in outputs if self.draw else ():
            self._count += 1
            name = picture_name(sample.get("img_id", f"{get_rank()}-{self._count}"), sample.text, sample.img_path)
            path = None if self.test_out_dir is None else self._folder(runner) / name
            if get_rank() == 0:
                self._add(runner, "test_img", sample, self._count, path)
            elif path is not None:  # a visualiser acts on the first rank only
                save_picture(draw_sample(read_rgb(sample.img_path), sample, threshold=self._threshold(runner)), path)

    def after_test(self, runner: Runner) -> None:
        if self.draw and self.test_out_dir is not None:
            runner.logger.info(f"The pictures are in {self._folder(runner)}")

    def _folder(self, runner: Runner) -> Path:
        return Path(runner.log_dir, self.test_out_dir or "")

    def _threshold(self, runner: Runner) -> float:
        return runner.cfg.get("score_threshold", DEFAULT_THRESHOLD) if self.score_thr is None else self.score_thr

    def _add(self, runner: Runner, name: str, sample: DetDataSample, step: int, path: Path | None = None) -> None:
        runner.visualizer.add_datasample(
            name,
            read_rgb(sample.img_path),
            data_sample=sample,
            show=self.show,
            wait_time=self.wait_time,
            out_file=None if path is None else str(path),
            pred_score_thr=self._threshold(runner),
            step=step,
        )
