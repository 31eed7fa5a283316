"""The precision-recall plot."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mmground.errors import GroundingError
from mmground.files import atomic_path
from mmground.scoring.diagnosis import Curve


def plot_curves(curves: Mapping[str, Curve], title: str, path: Path) -> None:
    """Draw each named curve with a dot at its best F1. The suffix of `path` chooses the format."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise GroundingError(f"{path.name}: the plot's name must end in .png, .pdf or .svg")
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for name, curve in curves.items():
        (line,) = axes.plot(100 * curve.recall, 100 * curve.precision)
        if best := curve.best_f1():
            axes.plot(best["recall"], best["precision"], "o", color=line.get_color(), clip_on=False)
        lines.append(line)
        labels.append(f"{name}: F1 {best['f1']:.1f} at score {best['threshold']:.3g}" if best else name)
    for text in axes.legend(lines, labels, loc="lower left").get_texts():
        text.set_parse_math(False)
    axes.set(xlim=(0, 100), ylim=(0, 102), xlabel="Recall (%)", ylabel="Precision (%)", title=title)
    axes.grid(alpha=0.3)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=150)
