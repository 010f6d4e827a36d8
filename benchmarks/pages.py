"""Writes the results into docs/benchmarks.md."""

from collections.abc import Iterator, Sequence

from bench import CASES, ONCE, OPENVINO_NNCF, OPENVINO_OURS, QUANTIZERS, TENFOLD, UNTUNED, Bench
from plot import draw
from results import Results, Row
from suite.cases import describe
from tables import fill, table, with_setting

COLUMNS = {
    "sqnr_db": ("SQNR, dB", "{:.1f}"),
    "precise_sqnr_db": ("With `x64quantprecision`", "{:.1f}"),
    "score": ("Score (FP32)", None),
    "speedup": ("Speed-up", "{:.2f}"),
    "size": ("Size", "{:.2f}"),
    "seconds": ("Time, s", "{:.0f}"),
    "steps_seconds": ("Steps to `emit`, s", "{:.1f}"),
    "peak_gb": ("Peak, GB", "{:.2f}"),
    "integer_multiply_share": ("Integer multiplications", "{:.0%}"),
    "verdict": ("Gate", "{}"),
}
SCORES = {"classify": "{:.1%} ({:.1%})", "embed": "{:.4f} ({:.0f})", "language": "{:.1f} ({:.1f})"}
PLOT = "benchmarks.svg"


def write_benchmarks(bench: Bench) -> str:
    """Fills each table that has been measured, and gives their text."""
    results, docs = bench.results, bench.options.docs
    comparison = _figures(bench, QUANTIZERS, list(COLUMNS))
    untuned = _figures(
        bench, QUANTIZERS, ("sqnr_db", "precise_sqnr_db", "speedup", "size", "seconds", "verdict"), UNTUNED
    )
    if judged := _judged(results):
        draw(judged, docs / PLOT)
        comparison = f"![Speed-up against SQNR for each case]({PLOT})\n\n{comparison}"
    in_openvino = _figures(bench, (OPENVINO_OURS, OPENVINO_NNCF), ("sqnr_db", "score", "speedup", "size", "verdict"))
    scaling = _figures(bench, (ONCE, TENFOLD), ("seconds", "steps_seconds", "peak_gb"))
    texts = {"run": comparison, "in_openvino": in_openvino, "scaling": scaling}
    texts = {
        script: with_setting(results, script, text) for script, text in texts.items() if results.get("setting", script)
    }
    if _rows(results, QUANTIZERS, UNTUNED):
        texts["untuned"] = untuned
    for name, text in texts.items():
        fill(docs / "benchmarks.md", name, text)
    return "\n\n".join(texts.values())


def _rows(results: Results, names: Sequence[str], cases: Sequence[str] = CASES) -> list[Row]:
    return [row for case in cases for name in names if (row := results.get(case, name))]


def _judged(results: Results) -> list[Row]:
    return [row for row in _rows(results, QUANTIZERS) if "speedup" in row]


def _figures(bench: Bench, names: Sequence[str], keys: Sequence[str], cases: Sequence[str] = CASES) -> str:
    found = _rows(bench.results, names, cases)
    keys = [key for key in keys if any(key in row for row in found)]
    rows = [[row["case"], row["name"], *_cells(bench, row, keys)] for row in found]
    return table(("Case", "Run", *(COLUMNS[key][0] for key in keys)), rows)


def _cells(bench: Bench, row: Row, keys: Sequence[str]) -> Iterator[str]:
    for key in keys:
        if key not in row:
            yield "fails" if "error" in row and key == keys[0] else ""
        elif key == "score":
            yield SCORES[describe(bench.cache / row["case"])["task"]].format(row["score"], row["fp32_score"])
        else:
            yield "more than " * ("capped" in row) + COLUMNS[key][1].format(row[key])
