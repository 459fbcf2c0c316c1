"""Draws docs/speedups.svg from the table beside plain CrypTen in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)x \| ([\d.]+)x[^|]*\|$", re.MULTILINE)


def main() -> None:
    table = (DOCS / "performance.md").read_text().split("\n## Beside plain CrypTen")[1]
    table = table.split("\n## ")[0]
    rows = [(work, float(ratio), float(target)) for work, ratio, target in ROW.findall(table)]
    works, ratios, targets = zip(*reversed(rows), strict=True)

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mpcpack"})
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if r >= t else "#c05621" for r, t in zip(ratios, targets, strict=True)]
    axes.barh(works, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter(targets, works, marker="|", s=260, color="black", label="target", zorder=3)
    for work, ratio, target in rows:
        axes.text(max(ratio, target) * 1.08, work, f"{ratio:g}x", va="center")
    axes.set(xscale="log", xlim=(1, 2 * max(ratios)), xlabel="times faster than plain CrypTen")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "speedups.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
