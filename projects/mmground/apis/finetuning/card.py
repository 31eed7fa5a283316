"""The model card of a fine-tuned model."""

from dataclasses import dataclass

from mmground.apis.finetuning.data import Splits
from mmground.bundled.folders import CONFIG, PLOT
from mmground.scoring.intervals import Difference

_CARD = """\
# {start}, fine-tuned

Trained for {outcome.epochs} epochs on {train:,} images, in {outcome.minutes:.1f} minutes.
The terms of `{start}` and of the data apply to it.

## Scores

In percent, on {val:,} other images. They chose the epoch and the threshold, so new images will score a little lower.

| | Before | After | Gain (95% interval) |
|---|---|---|---|
{rows}
![Precision against recall]({plot})

{kept}"""
_TRAINED = """\
The weights are those of the best epoch.

## What it forgot

{forgot}

## Training it again

`mim train mmdet {config} --gpus 0` repeats the run, on the machine that has the data. That needs the subfolder `run`;
using the model does not.
"""
_UNTRAINED = "Training lowered the score, so this folder holds the starting weights, whose scores are under Before.\n"
_FORGOT = {
    True: "Only these classes have changed: each now means what it does in this data, and may no longer be found in\n"
    "other pictures. Any other word gets the same answer as before.",
    False: "All of its trained part has moved towards this data, so expect it to have forgotten much of what it knew\n"
    "of other pictures and words. How much was not measured.",
}


@dataclass
class Outcome:
    """`scores` are on val, with those of the starting model as their baseline.

    With `keeps_start`, training lowered the leading `metric`, and the folder holds the starting model's weights.
    """

    metric: str
    scores: dict[str, Difference]
    threshold: float | None
    epochs: int
    minutes: float
    keeps_start: bool = False
    needs_trust: bool = False


def _row(name: str, score: Difference) -> str:
    interval = "{:+.1f} to {:+.1f}".format(*score.interval) if score.interval else ""
    shown = "".join(f"&#{ord(char)};" if char in "|<>&[]*`\\" else char for char in name)
    return f"| {shown} | {score.baseline:.1f} | {score.score:.1f} | {score.difference:+.1f} ({interval}) |\n"


def card(outcome: Outcome, splits: Splits, start: str, only_classes: bool) -> str:
    """`only_classes` says that nothing but an adapter for the data's classes was trained."""
    names = ["bbox/AP50", "bbox/AP"] if splits.classes else [outcome.metric, "any_box/R@1"]
    names += [f"bbox/AP50/{name}" for name in splits.classes]
    rows = "".join(_row(name, outcome.scores[name]) for name in names if name in outcome.scores)
    train, val = (len({record["img_path"] for record in records}) for records in (splits.train, splits.val))
    kept = _UNTRAINED if outcome.keeps_start else _TRAINED.format(forgot=_FORGOT[only_classes], config=CONFIG)
    return _CARD.format(start=start, outcome=outcome, plot=PLOT, train=train, val=val, rows=rows, kept=kept)
