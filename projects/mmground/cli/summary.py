"""An inferencer's result as lines for people."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mmground.cli.data_options import printable


def summarise(result: Mapping[str, Any], threshold: float) -> list[str]:
    """The score, box and phrase of what the result's picture shows."""
    if "phrases" in result:
        lines = []
        for given in result["phrases"]:
            found = zip(given["scores"], given["boxes"], strict=True)
            lines += [_line(score, box, given["phrase"]) for score, box in found]
            if not given["boxes"]:
                lines.append(f"no box reaches {threshold:g} for: {given['phrase']}")
        return lines
    items = result["predictions"]
    lines = [_line(item["score"], item["box"], item.get("phrase", "")) for item in items if item["score"] >= threshold]
    best = f"; the best score is {items[0]['score']:.2f}" if items else ""
    return lines or [f"no box reaches the threshold of {threshold:g}{best}"]


def _line(score: float, box: Sequence[float], phrase: str) -> str:
    return f"{score:.2f}  [{', '.join(f'{side:4.0f}' for side in box)}]  {phrase}"


def report_bad_files(faults: Sequence[str]) -> int:
    """List what a command had to pass over, and give its exit status."""
    if faults:
        print(
            f"{len(faults):,} could not be answered:",
            *(f"  {printable(fault)}" for fault in faults),
            sep="\n",
            file=sys.stderr,
        )
    return 2 if faults else 0
