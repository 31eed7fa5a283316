"""Draw speed against AP50 from the table in docs/performance.md, so that the two never differ."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
_SIZE_ROW = re.compile(r"--size (\d+)` \| (\d+) \|[^|]*\| ([\d.]+) \|")
_BASELINE_ROW = re.compile(r"\| YOLO-World[^|]*\| (\d+) \|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS / "pictures" / "sizes.png")
    args = parser.parse_args()
    page = (DOCS / "performance.md").read_text("utf-8")
    sizes, times, scores = zip(*(map(float, row) for row in _SIZE_ROW.findall(page)), strict=True)
    (baseline,) = _BASELINE_ROW.findall(page)
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(times, scores, "o-", label="dq-detr-open --fast --size N")
    for size, time, score in zip(sizes, times, scores, strict=True):
        axes.annotate(f"{size:.0f}", (time, score), (6, -11), textcoords="offset points")
    axes.axvline(float(baseline), color="grey", linestyle="--", label="YOLO-World-S, forward call alone")
    axes.set(xlabel="ms a photograph, on two cores", ylabel="AP50 of 80 classes", xlim=(0, 1.15 * max(times)))
    axes.margins(y=0.12)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
