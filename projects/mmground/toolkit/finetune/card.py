"""The model card of a fine-tuned model."""

from mmground.toolkit.finetune.data import Splits
from mmground.toolkit.finetune.outcome import Outcome
from mmground.toolkit.model_zoo.folders import CONFIG, PLOT

_CARD = """\
# {start}, fine-tuned

{how} on {train:,} images, in {outcome.minutes:.1f} minutes.
The terms of `{start}` and of the data apply to it.

## Scores

In percent. {outcome.method}
The same images chose what is kept and the thresholds, so new images may score a little lower. A result is called better
only where the interval of the difference excludes zero.

{table}

![Precision against recall]({plot})

{kept}"""
_FITTED = """\
## What changed

Only the tuned classes have changed: each now means what it does in this data, and may no longer be found in other
pictures. A class that keeps the start's answers, and any other word, gets the same boxes and threshold as before,
given the same tiles.
"""
_TRAINED = f"""\
The weights are those of the best epoch.

## What it forgot

All of its trained part has moved towards this data, so expect it to have forgotten much of what it knew of other
pictures and words. How much was not measured.

## Training it again

`mim train mmdet {CONFIG} --gpus 0` repeats the run, on the machine that has the data. That needs the subfolder `run`;
using the model does not.
"""
_UNTRAINED = "Nothing came out better, so this folder holds the starting weights, whose scores are under Before.\n"


def _row(cells: list[str]) -> str:
    shown = ("".join(f"&#{ord(char)};" if char in "|<>&[]*`\\" else char for char in cell) for cell in cells)
    return f"| {' | '.join(shown)} |"


def card(outcome: Outcome, splits: Splits, start: str) -> str:
    head, *rows = outcome.table()
    return _CARD.format(
        start=start,
        outcome=outcome,
        how=f"Trained for {outcome.epochs} epochs" if outcome.epochs else "Fitted",
        train=len({record["img_path"] for record in splits.train}),
        table="\n".join([_row(head), "|---" * len(head) + "|", *map(_row, rows)]),
        plot=PLOT,
        kept=_UNTRAINED if outcome.keeps_start else _TRAINED if outcome.epochs else _FITTED,
    )
