"""Score a model, train it for a given time, and keep its best epoch."""

import copy
import io
import itertools
import logging
import re
import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.hooks import Hook
from tqdm import tqdm

from mmground.errors import counted, warn
from mmground.formats import read_records
from mmground.formats.limits import DEFAULT_THRESHOLD
from mmground.models.weights import load_weights
from mmground.scoring.average_precision import Pool
from mmground.scoring.diagnosis import PRCurve
from mmground.scoring.evaluation import Evaluation, evaluate
from mmground.scoring.intervals import paired_comparison
from mmground.toolkit.finetune.cross_validation import RESAMPLES, class_metric
from mmground.toolkit.finetune.data import Splits
from mmground.toolkit.finetune.model_selection import best_threshold
from mmground.toolkit.finetune.recipe import leading_metric, make_config, set_length
from mmground.toolkit.finetune.report import Outcome, Tuned
from mmground.toolkit.inference.language import LanguageCheck
from mmground.toolkit.model_zoo.folders import RUN
from mmground.toolkit.model_zoo.packing import write_model_folder
from mmground.utils.cache import cache_folder
from mmground.utils.catalog import WEIGHTS
from mmground.utils.config_text import OWN_FOLDER, OwnFile
from mmground.utils.configs import PlainConfig, map_settings

_TIMED_STEPS = 4
_SPARE_SECONDS = 30  # for loading the model again, and for the last scores
_START, _WORK = "start.safetensors", "work"
_NO_RECIPE = ("work_dir", "class_thresholds", "nms_thresholds", "history")
_PATH = re.compile(r"(?<!\S)(?:[A-Z]:)?[/\\][^\n]*[/\\]")  # the folders of an absolute path


def train(
    network: Any, base: Config, splits: Splits, classes: Mapping[str, str], seed: int, stage: Path, deadline: float
) -> Tuned:
    """Train until about `deadline`, a `time.monotonic()`. `stage` gets the run's files.

    Returns:
        The best epoch; or the base model, if the leading score fell or any class got clearly worse.
    """
    metric, log = leading_metric(network, bool(classes)), io.StringIO()
    cfg = make_config(network, base, stage / _START, splits, classes, stage, cache_folder("features"))
    cfg.merge_from_dict({"randomness.seed": seed, "work_dir": str(stage / _WORK)})
    if not classes:  # a class is learned from its boxes, in any script
        check = LanguageCheck(network.tokenizer.reader or network.tokenizer.backend)
        check.check_texts(record["text"] for record in (*splits.train, *splits.val))
    (stage / _WORK).mkdir()
    write_model_folder(stage / _WORK, network, base, {}, "")  # a model that cannot be saved raises here
    (stage / _WORK / WEIGHTS).rename(stage / _START)
    trained, before, after, epochs = _train(cfg, base, stage, deadline, log)
    for path in stage.glob(f"{_WORK}/training/*/vis_data/scalars.json"):
        path.rename(stage / path.name)
    shutil.rmtree(stage / _WORK)  # mmengine's checkpoints and text logs hold this machine's paths

    scores = paired_comparison(after.scores, before.scores, after.image_numbers, RESAMPLES)
    of_classes = [scores.get(class_metric(name)) for name in classes]
    has_worse_class = any(score and score.interval and score.interval[1] < 0 for score in of_classes)
    keeps_base = scores[metric].difference < 0 or has_worse_class
    kept, result = (base, before) if keeps_base else (cfg, after)
    keeps_threshold = network.fine_tuning(list(classes.values()), splits.most_boxes).keeps_threshold
    if not keeps_threshold and (best := PRCurve.of(_pool(result)).best_f1()):
        kept.score_threshold = int(best["threshold"] * 1e4) / 1e4  # rounded down, so that the box at it stays
    if result.box_table:
        expected = min(max(kept.get("score_threshold", DEFAULT_THRESHOLD), 1e-4), 1 - 1e-4)
        kept.class_thresholds = {name: best_threshold(at[0], expected) for name, at in result.box_table.pools.items()}
    tuned_earlier = base.class_prompts if base.get("class_thresholds") else None
    kept.class_prompts = dict(classes) or tuned_earlier
    method = f"Validated on {counted(len({record['img_path'] for record in splits.val}), 'val image')}."
    outcome = Outcome(metric, scores, method, epochs, keeps_base=keeps_base)
    model, recipe = (network, None) if keeps_base else (trained, _recipe(cfg))
    lines = _PATH.sub("", log.getvalue()).splitlines()
    return Tuned(model, kept, outcome, [_pool(before), _pool(after)], lines, recipe)


class _Progress(Hook):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def after_train_iter(self, *_: Any, **__: Any) -> None:
        self.bar.update()


def _train(
    cfg: Config, base: Config, stage: Path, deadline: float, log: io.StringIO
) -> tuple[Any, Evaluation, Evaluation, int]:
    """The model of the best epoch, the evaluations before and after, and the number of epochs."""
    runner = _started(cfg)
    loader = runner.train_dataloader  # this fills the feature cache
    has_new_head = cfg.model.get("bbox_head") != base.model.get("bbox_head")
    scored = _started(Config({**cfg.to_dict(), "model": base.model})) if has_new_head else runner
    before, val_seconds = _scored(scored, stage / "before.jsonl")
    epoch_seconds = _step_seconds(runner) * len(loader)
    left = deadline - time.monotonic() - _SPARE_SECONDS
    if left < epoch_seconds:
        warn("encoding the data took most of the time, so one epoch is trained; a rerun skips the encoding")
    epochs = set_length(cfg, 0.85 * max(left, 1), epoch_seconds, val_seconds, len(loader))
    steps = epochs * len(loader)
    del runner, scored, loader

    runner = _runner(cfg, {"work_dir": str(stage / _WORK / "training")})
    runner.logger.setLevel("INFO")  # the terminal's handler stays at warnings
    runner.logger.addHandler(logging.StreamHandler(log))
    with tqdm(total=steps, desc="Training", unit="step") as bar:
        runner.register_hook(_Progress(bar))
        runner.train()
    load_weights(runner.bare_model, runner.message_hub.get_info("best_ckpt"), **cfg.weight_keys)
    return runner.bare_model, before, _scored(runner, stage / "after.jsonl")[0], epochs


def _runner(cfg: Config, options: dict[str, Any]) -> Any:
    """A runner that has not printed its config and its hooks, and logs to the terminal alone."""
    cfg = PlainConfig(copy.deepcopy(cfg.to_dict()))
    cfg.merge_from_dict({"log_level": "WARNING", "experiment_name": uuid.uuid4().hex, **options})
    runner = RUNNERS.build(cfg)
    for handler in [each for each in runner.logger.handlers if isinstance(each, logging.FileHandler)]:
        runner.logger.removeHandler(handler)
        handler.close()  # on Windows and NFS, an open file keeps its folder from being removed
    return runner


def _started(cfg: Config) -> Any:
    """A runner whose model has the base weights, and which saves and logs nothing."""
    silent = {"default_hooks.checkpoint": None, "default_hooks.logger": None}
    runner = _runner(cfg, {**silent, "work_dir": str(Path(cfg.work_dir, uuid.uuid4().hex))})
    load_weights(runner.bare_model, cfg.load_from, **cfg.weight_keys)
    return runner


def _scored(runner: Any, predictions: Path) -> tuple[Evaluation, float]:
    """The model on val, and the seconds that this takes."""
    metric = runner.val_evaluator.metrics[0]
    metric.outfile, began = str(predictions), time.monotonic()
    runner.val_loop.run()
    metric.outfile, seconds = None, time.monotonic() - began
    return evaluate(read_records(runner.cfg.val_dataloader.dataset.ann_file), predictions), seconds


def _step_seconds(runner: Any) -> float:
    """Of a training step, after one that warms up. This changes the runner's model."""
    optimiser, times = runner.build_optim_wrapper(runner.optim_wrapper), [time.monotonic()]
    batches = (batch for _ in itertools.count() for batch in runner.train_dataloader)
    for batch in itertools.islice(batches, _TIMED_STEPS + 1):
        runner.model.train().train_step(batch, optimiser)
        times.append(time.monotonic())
    return (times[-1] - times[1]) / _TIMED_STEPS


def _pool(result: Any) -> Pool:
    return result.box_table.pooled() if result.box_table else result.cmap_table.pairs


def _recipe(cfg: Config) -> dict[str, Any]:
    """The config with its files in `run`, and with the usual places for the logs and the feature cache."""

    def moved(key: object, value: Any) -> Any:
        return OwnFile(f"{OWN_FOLDER}{RUN}/{Path(value).name}") if key in ("ann_file", "load_from") else value

    recipe = {key: value for key, value in map_settings(cfg.to_dict(), moved).items() if key not in _NO_RECIPE}
    if recipe.get("feature_cache"):
        recipe["feature_cache"]["root"] = "work_dirs/feature_cache"
    return recipe
