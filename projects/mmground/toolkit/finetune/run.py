"""From labelled data and a starting model to a model folder."""

import os
import time
from collections.abc import Mapping, Sequence
from itertools import filterfalse
from pathlib import Path

import torch

from mmground.compat.chosen_device import running_on
from mmground.errors import GroundingError, warn
from mmground.formats.class_lists import spelling_among
from mmground.formats.records import ImageFolders
from mmground.scoring.plot import plot_curves
from mmground.toolkit.finetune.card import card
from mmground.toolkit.finetune.data import Splits, read_splits
from mmground.toolkit.finetune.few_shot import learner_of, own_settings, prompts_of
from mmground.toolkit.finetune.fitting import fit_classes
from mmground.toolkit.finetune.model_selection import tiles_to_try
from mmground.toolkit.finetune.outcome import Outcome, Tuned
from mmground.toolkit.finetune.training import train
from mmground.toolkit.inference.postprocessing.tile_merger import Tile, check_tile
from mmground.toolkit.model_zoo.folders import LOG, PARTS, PLOT, RUN, History, is_model_folder, read_manifest
from mmground.toolkit.model_zoo.loading import choose_device, load_model
from mmground.toolkit.model_zoo.packing import write_model_folder
from mmground.toolkit.outputs import Output
from mmground.utils.catalog import DEFAULT_MODEL, resolve_model
from mmground.utils.files import PathLike
from mmground.utils.images import image_digest


def finetune(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    val: PathLike | None = None,
    model: PathLike = DEFAULT_MODEL,
    weights: PathLike | None = None,
    minutes: float = 15,
    *,
    split: str | None = None,
    images: ImageFolders | list[PathLike] = None,
    prompts: Mapping[str, str] | None = None,
    tile: Tile = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> Outcome:
    """Write the model folder `out`. Its subfolder `run` gets the run's data, predictions and log.

    Args:
        data: One data set or several, which are merged by class name.
        minutes: For a model that is trained, the feature cache included. The run is shorter where more would not help.
            For fitted classes, it bounds which tiles are tried.
        images: The image folder of all data sets, or a list with that of each.
        prompts: Other words for some of the classes.
        tile: The side of the tiles in which fitted classes are learned and asked, or 0. The default is the start's own,
            or else is chosen by validation.
        device, trust: As in `mmground.toolkit.model_zoo.loading.load_model`.
        overwrite: Also replace files in `out` that `finetune` did not write, or that were changed since.
    """
    check_tile(tile)
    started, target = time.monotonic(), choose_device(device)
    paths = [data] if isinstance(data, (str, os.PathLike)) else list(data)
    where, inputs = ", ".join(map(str, paths)), [*paths, val, *resolve_model(model, weights)]
    output = Output.folder(Path(out).absolute(), "finetune", overwrite, inputs, PARTS)
    known = read_manifest(model).classes if is_model_folder(model) else None
    splits = read_splits(paths, val, split, images if isinstance(images, list) else [images], known or ())
    if unknown := list(filterfalse(spelling_among(splits.classes), prompts or ())):
        raise GroundingError(
            f"{where}: there is no class {unknown[0]!r}; it has {', '.join(splits.classes) or 'captions'}"
        )
    network, start = load_model(model, weights, "cpu", trust=trust)
    start, classes = own_settings(start), prompts_of(splits.classes, start, prompts)
    history = History.model_validate(start.get("history") or {})
    learner = learner_of(network.to(target), start, classes) if classes else None
    if tile and learner is None:
        raise GroundingError("tiles are for classes that are fitted on dq-detr-open or its fine-tunes")
    splits.hold_out(history, seed, learner is None)
    splits.check_boxes(where, learner is None)
    for note in splits.notes:
        warn(note)
    history = history.after(val=(image_digest(record["img_path"]) for record in splits.val))

    # The stage lies as deep as `run` will, so the lists' relative paths to the images hold in both.
    with output.replacing() as stage, running_on(target):
        splits.write(stage)
        if learner is None:
            tuned = train(network.cpu(), start, splits, classes, seed, stage, started + 60 * minutes)
            digests = {image_digest(path) for path in {record["img_path"] for record in splits.train}}
            tuned.cfg.history = history.after((digest, classes) for digest in digests).model_dump()
        else:
            start.class_prompts = {**start.class_prompts, **classes}
            check_tile(side := start.get("tile") if tile is None else tile)
            tiles = tiles_to_try(splits, minutes) if side is None or side == "auto" else [side]
            tuned = fit_classes(network, start, learner, splits, history, seed, stage, tiles)
        tuned.outcome.minutes = (time.monotonic() - started) / 60
        if learner is not None and tuned.outcome.minutes > minutes:
            warn("encoding every image took longer than the minutes given; a rerun skips the encoding")
        _hand_over(tuned, splits, Path(model).name, stage)
    return tuned.outcome


def _hand_over(tuned: Tuned, splits: Splits, start: str, stage: Path) -> None:
    """Move the run's files to their subfolder, and write the model folder around it."""
    outcome, files = tuned.outcome, list(stage.iterdir())
    outcome.class_thresholds = dict(tuned.cfg.get("class_thresholds") or {})
    outcome.shown = [
        name for name in (outcome.metric, "bbox/AP" if splits.classes else "any_box/R@1") if name in outcome.scores
    ]
    outcome.shown += [f"bbox/AP50/{name}" for name in splits.classes]
    (stage / RUN).mkdir()
    for path in files:
        path.rename(stage / RUN / path.name)
    lines = [f"{len(splits.train):,} train and {len(splits.val):,} val samples", *tuned.log, outcome.method]
    lines += ["\t".join(row) for row in outcome.table()]
    (stage / RUN / LOG).write_bytes("".join(f"{line}\n" for line in lines).encode(errors="replace"))
    plot_curves(tuned.curves, "On images that it was not trained on", stage / PLOT)
    figures = {name: {"before": each.baseline, "after": each.score} for name, each in outcome.scores.items()}
    text = card(outcome, splits, start)
    outcome.needs_trust = write_model_folder(stage, tuned.model, tuned.cfg, figures, text, tuned.recipe)
