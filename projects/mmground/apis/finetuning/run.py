"""Score a model, train it for a given time, and keep its best epoch."""

import copy
import itertools
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import RUNNERS
from mmengine.config import Config

from mmground.apis.finetuning.card import Outcome, card
from mmground.apis.finetuning.data import read_splits
from mmground.apis.finetuning.recipe import leading_metric, make_config, set_length
from mmground.apis.loading import load_model
from mmground.apis.packing import config_text, pin_encoders, write_model_folder
from mmground.bundled.catalog import DEFAULT_MODEL, resolve_model
from mmground.bundled.folders import CONFIG, PLOT
from mmground.errors import GroundingError, warn
from mmground.files import cache_folder
from mmground.formats import read_records
from mmground.formats.class_lists import default_prompt
from mmground.formats.records import ImageFolders, PathLike
from mmground.models.weights import load_weights
from mmground.scoring.diagnosis import Curve
from mmground.scoring.evaluation import Evaluation, evaluate
from mmground.scoring.intervals import paired_comparison
from mmground.scoring.plot import plot_curves

_TIMED_STEPS = 4
_SPARE_SECONDS = 30  # for loading the model again, and for the last scores


def finetune(
    data: PathLike,
    out: PathLike,
    val: PathLike | None = None,
    model: PathLike = DEFAULT_MODEL,
    weights: PathLike | None = None,
    minutes: float = 15,
    *,
    split: str | None = None,
    images: ImageFolders = None,
    prompts: Mapping[str, str] | None = None,
    seed: int = 0,
) -> Outcome:
    """Write the model folder `out`. Its subfolder `run` gets the data's lists, the logs and the checkpoints.

    Args:
        minutes: For everything, the feature cache included. The run is shorter where more would not help.
        prompts: Other words for some of the classes.
    """
    started, folder = time.monotonic(), Path(out).absolute() / "run"
    splits = read_splits(data, val, split, images, seed)
    if unknown := sorted(set(prompts or ()) - set(splits.classes)):
        raise GroundingError(
            f"{data}: there is no class {unknown[0]!r}; it has {', '.join(splits.classes) or 'captions'}"
        )
    for note in splits.notes:
        warn(note)
    network, start = load_model(model, weights, "cpu")
    given = {**(start.get("class_prompts") or {}), **(prompts or {})}
    classes = {name: given.get(name) or default_prompt(name) for name in splits.classes}
    metric, start_weights = leading_metric(network, bool(classes)), resolve_model(model, weights)[1]
    cfg = make_config(
        network, start, Path(str(start_weights)).absolute(), splits, classes, folder, cache_folder("features")
    )
    cfg.randomness.seed = seed
    pin_encoders(network, cfg)
    del network
    splits.write(folder)

    runner = _runner(cfg, {"default_hooks.checkpoint": None, "default_hooks.logger": None})
    loader = runner.train_dataloader  # this fills the feature cache
    before, val_seconds = _scored(runner, folder / "before.jsonl")
    epoch_seconds = _step_seconds(runner) * len(loader)
    left = 60 * minutes - (time.monotonic() - started) - _SPARE_SECONDS
    if left < epoch_seconds:
        warn(f"encoding the data took most of the {minutes:g} minutes, so one epoch is trained; a rerun skips that")
    epochs = set_length(cfg, 0.85 * max(left, 1), epoch_seconds, val_seconds, len(loader))
    del runner, loader
    (folder / CONFIG).write_text(config_text(cfg), encoding="utf-8")
    runner = _runner(Config.fromfile(folder / CONFIG), {})
    for part in (runner.logger, *runner.logger.handlers):
        part.setLevel("INFO")
    runner.train()
    load_weights(runner.bare_model, runner.message_hub.get_info("best_ckpt"), **cfg.weight_keys)
    after = _scored(runner, folder / "after.jsonl")[0]

    scores = paired_comparison(after.scores, before.scores, after.image_numbers, resamples=400)
    curves = {name: _curve(result) for name, result in (("Before", before), ("After", after))}
    if best := curves["After"].best_f1():
        cfg.score_threshold = int(best["threshold"] * 1e4) / 1e4  # rounded down, so that the box at it stays
    if scores[metric].difference <= 0:
        warn(f"training did not raise {metric} on val; more data, or checking it with `mmground browse`, may help")
    outcome = Outcome(metric, scores, cfg.get("score_threshold"), epochs, (time.monotonic() - started) / 60)
    plot_curves(curves, "On the val split", Path(out, PLOT))
    figures = {name: {"before": each.baseline, "after": each.score} for name, each in scores.items()}
    write_model_folder(
        Path(out),
        runner.bare_model,
        cfg,
        figures,
        card(outcome, splits, Path(model).name, "trained_parts" in cfg.model),
    )
    return outcome


def _runner(cfg: Config, options: dict[str, Any]) -> Any:
    """A runner that has not printed its config and its hooks."""
    cfg = copy.deepcopy(cfg)
    cfg.merge_from_dict({"log_level": "WARNING", "experiment_name": uuid.uuid4().hex, **options})
    return RUNNERS.build(cfg)


def _scored(runner: Any, predictions: Path) -> tuple[Evaluation, float]:
    """The model on val, and the seconds that this takes."""
    metric = runner.val_evaluator.metrics[0]
    metric.outfile, start = str(predictions), time.monotonic()
    runner.val_loop.run()
    metric.outfile, seconds = None, time.monotonic() - start
    return evaluate(read_records(runner.cfg.val_dataloader.dataset.ann_file), predictions), seconds


def _step_seconds(runner: Any) -> float:
    """Of a training step, after one that warms up. This changes the runner's model."""
    optimiser, times = runner.build_optim_wrapper(runner.optim_wrapper), [time.monotonic()]
    batches = (batch for _ in itertools.count() for batch in runner.train_dataloader)
    for batch in itertools.islice(batches, _TIMED_STEPS + 1):
        runner.model.train().train_step(batch, optimiser)
        times.append(time.monotonic())
    return (times[-1] - times[1]) / _TIMED_STEPS


def _curve(result: Any) -> Curve:
    return Curve.of(result.box_table.pooled() if result.box_table else result.cmap_table.pairs)
