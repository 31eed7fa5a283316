"""Score a model, train it for a given time, and keep its best epoch."""

import copy
import itertools
import logging
import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config

from mmground.apis.finetuning.card import Outcome, card
from mmground.apis.finetuning.data import read_splits
from mmground.apis.finetuning.recipe import leading_metric, make_config, set_length
from mmground.apis.loading import choose_device, load_model
from mmground.apis.packing import write_model_folder
from mmground.bundled.catalog import DEFAULT_MODEL, resolve_model
from mmground.bundled.config_text import OWN_FOLDER, OwnFile
from mmground.bundled.folders import PARTS, PLOT, RUN, WEIGHTS
from mmground.compat.chosen_device import running_on
from mmground.errors import GroundingError, warn
from mmground.files import PathLike, cache_folder
from mmground.formats import read_records
from mmground.formats.class_lists import default_prompt
from mmground.formats.records import ImageFolders
from mmground.models.weights import load_weights
from mmground.outputs import Output
from mmground.runtime.configs import RUNTIME, PlainConfig, map_settings, model_settings
from mmground.runtime.language import LanguageCheck
from mmground.scoring.diagnosis import Curve
from mmground.scoring.evaluation import Evaluation, evaluate
from mmground.scoring.intervals import paired_comparison
from mmground.scoring.plot import plot_curves

_TIMED_STEPS = 4
_SPARE_SECONDS = 30  # for loading the model again, and for the last scores
_START, _WORK = "start.safetensors", "work"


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
    device: str | torch.device | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> Outcome:
    """Write the model folder `out`. Its subfolder `run` gets what repeats the run, and the run's predictions and log.

    Args:
        minutes: For everything, the feature cache included. The run is shorter where more would not help.
        prompts: Other words for some of the classes.
        device, trust: As in `mmground.apis.loading.load_model`.
        overwrite: Also replace files in `out` that `finetune` did not write, or that were changed since.
    """
    started, target = time.monotonic(), choose_device(device)
    inputs = [data, val, *resolve_model(model, weights)]
    output = Output.folder(Path(out).absolute(), "finetune", overwrite, inputs, PARTS)
    splits = read_splits(data, val, split, images, seed)
    if unknown := sorted(set(prompts or ()) - set(splits.classes)):
        raise GroundingError(
            f"{data}: there is no class {unknown[0]!r}; it has {', '.join(splits.classes) or 'captions'}"
        )
    for note in splits.notes:
        warn(note)
    network, start = load_model(model, weights, "cpu", trust=trust)
    given = {**(start.get("class_prompts") or {}), **(prompts or {})}
    classes = {name: given.get(name) or default_prompt(name) for name in splits.classes}
    metric = leading_metric(network, bool(classes))
    start = Config({**model_settings(start.to_dict()), **RUNTIME, "default_scope": "mmdet"})

    # The stage lies as deep as `run` will, so the lists' relative paths to the images hold in both.
    with output.replacing() as stage, running_on(target):
        cfg = make_config(network, start, stage / _START, splits, classes, stage, cache_folder("features"))
        cfg.merge_from_dict({"randomness.seed": seed, "work_dir": str(stage / _WORK)})
        if not classes:  # a class is learned from its boxes, in any script
            check = LanguageCheck(network.tokenizer.reader or network.tokenizer.backend)
            check.check_texts(record["text"] for record in (*splits.train, *splits.val))
        (stage / _WORK).mkdir()
        write_model_folder(stage / _WORK, network, start, {}, "")  # a model that cannot be handed over shows now
        (stage / _WORK / WEIGHTS).rename(stage / _START)
        del network
        splits.write(stage)
        trained, before, after, epochs = _train(cfg, start, stage, started + 60 * minutes)

        scores = paired_comparison(after.scores, before.scores, after.image_numbers, resamples=400)
        if keeps_start := scores[metric].difference < 0:
            trained = load_model(model, weights, "cpu", trust=trust)[0]
        kept = start if keeps_start else cfg
        curves = {"Before": _curve(before), "After": _curve(after)}
        if best := curves["Before" if keeps_start else "After"].best_f1():
            kept.score_threshold = int(best["threshold"] * 1e4) / 1e4  # rounded down, so that the box at it stays
        kept.class_prompts = classes or None
        spent = (time.monotonic() - started) / 60
        outcome = Outcome(metric, scores, kept.get("score_threshold"), epochs, spent, keeps_start)

        _keep_the_run(stage)
        plot_curves(curves, "On the val split", stage / PLOT)
        figures = {name: {"before": each.baseline, "after": each.score} for name, each in scores.items()}
        text = card(outcome, splits, Path(model).name, bool(cfg.model.get("adapter_only")))
        recipe = None if keeps_start else _recipe(cfg)
        outcome.needs_trust = write_model_folder(stage, trained, kept, figures, text, recipe)
    return outcome


def _train(cfg: Config, start: Config, stage: Path, deadline: float) -> tuple[Any, Evaluation, Evaluation, int]:
    """The model of the best epoch, the evaluations before and after, and the number of epochs."""
    runner = _started(cfg)
    loader = runner.train_dataloader  # this fills the feature cache
    has_new_head = cfg.model.get("bbox_head") != start.model.get("bbox_head")
    scored = _started(Config({**cfg.to_dict(), "model": start.model})) if has_new_head else runner
    before, val_seconds = _scored(scored, stage / "before.jsonl")
    epoch_seconds = _step_seconds(runner) * len(loader)
    left = deadline - time.monotonic() - _SPARE_SECONDS
    if left < epoch_seconds:
        warn("encoding the data took most of the time, so one epoch is trained; a rerun skips the encoding")
    epochs = set_length(cfg, 0.85 * max(left, 1), epoch_seconds, val_seconds, len(loader))
    del runner, scored, loader

    runner = _runner(cfg, {"work_dir": str(stage / _WORK / "training")})
    for part in (runner.logger, *runner.logger.handlers):
        part.setLevel("INFO")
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
    """A runner whose model has the starting weights, and which saves and logs nothing."""
    silent = {"default_hooks.checkpoint": None, "default_hooks.logger": None}
    runner = _runner(cfg, {**silent, "work_dir": str(Path(cfg.work_dir, uuid.uuid4().hex))})
    load_weights(runner.bare_model, cfg.load_from, **cfg.weight_keys)
    return runner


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


def _keep_the_run(stage: Path) -> None:
    """Gather the run's files in `run`. mmengine's checkpoints and text logs go: they hold this machine's paths."""
    files = [*stage.glob("*.jsonl"), stage / _START, *stage.glob(f"{_WORK}/training/*/vis_data/scalars.json")]
    (stage / RUN).mkdir()
    for path in files:
        path.rename(stage / RUN / path.name)
    shutil.rmtree(stage / _WORK)


def _recipe(cfg: Config) -> dict[str, Any]:
    """The config with its files in `run`, and with the usual places for the logs and the feature cache."""

    def moved(key: object, value: Any) -> Any:
        return OwnFile(f"{OWN_FOLDER}{RUN}/{Path(value).name}") if key in ("ann_file", "load_from") else value

    recipe = {key: value for key, value in map_settings(cfg.to_dict(), moved).items() if key != "work_dir"}
    if recipe.get("feature_cache"):
        recipe["feature_cache"]["root"] = "work_dirs/feature_cache"
    return recipe
