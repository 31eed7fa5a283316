"""An inferencer's result as lines for people."""

from collections.abc import Mapping, Sequence
from typing import Any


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
