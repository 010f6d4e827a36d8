"""Speed against error, a panel for each case."""

from math import ceil
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench import QUANTIZERS
from results import Row

COLOURS = ("#0072b2", "#56b4e9", "#999999", "#e69f00", "#d55e00", "#009e73", "#117733", "#cc79a7", "#332288")
STYLES = dict(zip(QUANTIZERS, zip("oosDv^<PX", COLOURS, strict=True), strict=True))
COLUMNS = 3


def draw(rows: list[Row], out: Path) -> None:
    cases = list(dict.fromkeys(row["case"] for row in rows))
    height = ceil(len(cases) / COLUMNS)
    figure, marks = Figure(figsize=(9, 2.6 * height + 0.8), layout="constrained"), {}
    for index, case in enumerate(cases, start=1):
        axes = figure.add_subplot(height, COLUMNS, index, title=case, xlabel="Speed-up over FP32", ylabel="SQNR, dB")
        axes.axvline(1, color="#cccccc", linewidth=1, zorder=0)
        axes.margins(0.12)
        for row in (row for row in rows if row["case"] == case):
            marker, colour = STYLES[row["name"]]
            (marks[row["name"]],) = axes.plot(row["speedup"], row["sqnr_db"], marker, color=colour, markersize=8)
    names = [name for name in QUANTIZERS if name in marks]
    figure.legend([marks[name] for name in names], names, loc="outside upper center", ncols=5, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "calibrant"}):
        figure.savefig(out, metadata={"Date": None, "Creator": None})
