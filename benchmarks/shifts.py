"""SQNR of the CNNs on photos that are unlike the calibration's. Fills docs/benchmarks.md.

    python benchmarks/shifts.py

It scores the models that run.py has made. Nothing is timed, so the machine may be busy.
"""

import json

from bench import AUTO, QUARK, Bench, parser_for
from processes import output_of
from tables import fill, table, with_setting

SHIFTED_CASES = ("resnet50", "mobilenetv2", "resnet18")
COMPARED = (AUTO, "ort-static", "nncf", QUARK)


def key(name: str) -> str:
    return f"shifted-{name}"


def main() -> None:
    bench = Bench(options := parser_for(__doc__, SHIFTED_CASES, timed=False).parse_args())
    if options.cases:
        bench.note_setting("shifts")
    for case in options.cases:
        models = (bench.model(case, name) for name in COMPARED if bench.wants(case, key(name)))
        if made := [model for model in models if model.exists()]:
            for line in output_of(bench.python, "-m", "suite.shifts", bench.cache / case, *made).splitlines():
                figures = json.loads(line)
                bench.results.put(case, key(figures.pop("model")), figures)
    rows = {
        (case, name): row["shifts"]
        for case in SHIFTED_CASES
        for name in COMPARED
        if (row := bench.results.get(case, key(name)))
    }
    heads = ("Case", "Run", *map(str.capitalize, next(iter(rows.values()), ())))
    text = table(heads, [[*run, *(f"{sqnr:.1f}" for sqnr in shifts.values())] for run, shifts in rows.items()])
    print(text := with_setting(bench.results, "shifts", text))
    fill(options.docs / "benchmarks.md", "shifts", text)


if __name__ == "__main__":
    main()
