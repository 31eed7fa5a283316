"""An ablation's table from several runs of each row: every run's score, their mean, and its gain over the row before.

Each ROW is a folder with a predictions file for each run. The interval resamples the test images, the same for all
runs; how far a row's runs lie apart shows the luck of training, which the interval leaves out.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from mmground.errors import GroundingError, report_errors_briefly
from mmground.formats import read_records
from mmground.scoring.evaluation import Evaluation, evaluate
from mmground.scoring.intervals import paired_comparison


def mean_scores(runs: list[Evaluation], names: list[str], weights: np.ndarray | None = None) -> dict[str, float]:
    scores = [run.scores(weights) for run in runs]
    return {name: float(np.mean([own[name] for own in scores])) for name in names if name in scores[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", help="the test set's annotations")
    parser.add_argument("rows", metavar="ROW", nargs="+", type=Path)
    parser.add_argument("--split", help="the split of DATA")
    parser.add_argument("--scores", nargs="+", default=["CMAP50", "any_box/R@1"], help="default: CMAP50 any_box/R@1")
    args = parser.parse_args()
    records, before = read_records(args.data, split=args.split), None
    for row in args.rows:
        runs = {path: evaluate(records, path) for path in sorted(row.glob("*.jsonl"))}
        if not runs:
            raise GroundingError(f"{row}: there is no .jsonl file of predictions in this folder")
        scores = {path: run.scores() for path, run in runs.items()}
        for path, own in scores.items():
            if absent := [name for name in args.scores if name not in own]:
                raise GroundingError(f"{path}: there is no score {absent[0]}; it has {', '.join(own)}")
        scorer = partial(mean_scores, list(runs.values()), args.scores)
        gains = paired_comparison(scorer, before, next(iter(runs.values())).image_numbers) if before else {}
        for name, mean in scorer().items():
            line = f"{row.name}: {name} {mean:.1f} ({', '.join(f'{own[name]:.1f}' for own in scores.values())})"
            if (gain := gains.get(name)) and gain.interval:
                line += f", {gain.difference:+.1f} ({gain.interval[0]:+.1f} to {gain.interval[1]:+.1f})"
            print(line, flush=True)
        before = scorer


if __name__ == "__main__":
    report_errors_briefly()
    main()
