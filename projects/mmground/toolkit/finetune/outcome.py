"""What a fine-tune reports."""

from dataclasses import dataclass, field
from typing import Any

from mmengine.config import Config

from mmground.scoring.diagnosis import Curve
from mmground.scoring.intervals import Difference


@dataclass
class Outcome:
    """`scores` are of the delivered model on images that it was not trained on, with the start as their baseline.

    Attributes:
        metric: The leading score.
        method: Which images those are, as a sentence.
        epochs: 0 where classes were fitted without training.
        keeps_start: The folder holds the starting model's weights, since nothing came out better.
        class_thresholds: Of the classes that have their own; `threshold` is for every other word.
        shown: The names of the scores in `table`.
        remarks: By the name of a score: what became of its class, where the figures do not say it.
    """

    metric: str
    scores: dict[str, Difference]
    threshold: float | None
    method: str
    epochs: int = 0
    minutes: float = 0
    keeps_start: bool = False
    needs_trust: bool = False
    class_thresholds: dict[str, float] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    shown: list[str] = field(default_factory=list)

    def table(self) -> list[list[str]]:
        """A gain is claimed only where its interval lies above zero."""
        rows = [["", "Before", "After", "Difference (95% interval)", "Threshold", "Result"]]
        for name in self.shown:
            score, threshold = self.scores.get(name), self.class_thresholds.get(name.removeprefix("bbox/AP50/"))
            figures, result = ["-"] * 3, ""
            if score:
                low, high = score.interval or (0, 0)
                interval = f" ({low:+.1f} to {high:+.1f})" * bool(score.interval)
                figures = [f"{score.baseline:.1f}", f"{score.score:.1f}", f"{score.difference:+.1f}{interval}"]
                result = "better" if low > 0 else "worse" if high < 0 else "no clear change" * bool(score.interval)
            rows.append([name, *figures, "" if threshold is None else f"{threshold:g}", self.remarks.get(name, result)])
        return rows


@dataclass
class Tuned:
    """A model to hand over. `recipe` has the settings that train it again, and `log` the lines of the run."""

    model: Any
    cfg: Config
    outcome: Outcome
    curves: dict[str, Curve]
    log: list[str]
    recipe: dict[str, Any] | None = None
