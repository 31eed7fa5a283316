"""The result of a fine-tune, as a table of scores and as a model card."""

from dataclasses import dataclass, field
from typing import Any

from mmengine.config import Config

from mmground.errors import counted
from mmground.scoring.average_precision import Pool
from mmground.scoring.intervals import Difference
from mmground.toolkit.model_zoo.folders import PLOT
from mmground.utils.catalog import CONFIG

_CARD = """\
# {base}, fine-tuned

{how} on {images}, in {outcome.minutes:.1f} minutes.
The terms of `{base}` and of the data apply to it.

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
pictures. Every other class and word gets the same boxes and threshold as from the base model, given the same tiles.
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
_UNTRAINED = "Nothing came out better, so this folder holds the base model, whose scores are under Before.\n"


@dataclass
class Outcome:
    """What `finetune` returns.

    Attributes:
        metric: The name of the leading score.
        scores: Of the saved model on held-out images, each with the base model's as its baseline.
        method: Which images those are, in sentences.
        epochs: 0 where class heads were fitted without training.
        keeps_base: The folder holds the base model's weights, since nothing came out better.
        class_thresholds: Of the classes that have their own.
        remarks: By the name of a score: what became of its class, where the figures do not say it.
    """

    metric: str
    scores: dict[str, Difference]
    method: str
    epochs: int = 0
    minutes: float = 0
    keeps_base: bool = False
    needs_trust: bool = False
    classes: tuple[str, ...] = ()
    class_thresholds: dict[str, float] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)

    def table(self) -> list[list[str]]:
        """The main scores and each class's as rows of text. A gain counts only where its interval is above zero."""
        overall = [name for name in (self.metric, "bbox/AP" if self.classes else "any_box/R@1") if name in self.scores]
        thresholds = {f"bbox/AP50/{name}": f"{value:g}" for name, value in self.class_thresholds.items()}
        rows = [["", "Before", "After", "Difference (95% interval)", "Threshold", "Result"]]
        for name in [*overall, *(f"bbox/AP50/{name}" for name in self.classes)]:
            figures, result = ["-"] * 3, ""
            if score := self.scores.get(name):
                figures = [f"{score.baseline:.1f}", f"{score.score:.1f}", f"{score.difference:+.1f}"]
            if score and score.interval:
                low, high = score.interval
                figures[2] += f" ({low:+.1f} to {high:+.1f})"
                result = "better" if low > 0 else "worse" if high < 0 else "no clear change"
            rows.append([name, *figures, thresholds.get(name, ""), self.remarks.get(name, result)])
        return rows

    def card(self, base: str, train_images: int) -> str:
        """The model card in Markdown, given the base model's name."""
        head, *rows = self.table()
        return _CARD.format(
            base=base,
            outcome=self,
            how=f"Trained for {counted(self.epochs, 'epoch')}" if self.epochs else "Fitted",
            images=counted(train_images, "image"),
            table="\n".join([_row(head), "|---" * len(head) + "|", *map(_row, rows)]),
            plot=PLOT,
            kept=_UNTRAINED if self.keeps_base else _TRAINED if self.epochs else _FITTED,
        )


def _row(cells: list[str]) -> str:
    shown = ("".join(f"&#{ord(char)};" if char in "|<>&[]*`\\" else char for char in cell) for cell in cells)
    return f"| {' | '.join(shown)} |"


@dataclass
class Tuned:
    """What training and fitting both return."""

    model: Any
    cfg: Config
    outcome: Outcome
    pools: list[Pool]  # the matches before and after, for the precision-recall plot
    log: list[str]
    recipe: dict[str, Any] | None = None  # the settings that train it again
