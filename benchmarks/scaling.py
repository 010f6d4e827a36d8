"""Time and peak memory of `--precision static` with ten times the calibration samples. Fills docs/benchmarks.md.

    python benchmarks/scaling.py --data DATA

The run with the case's own samples is taken from run.py's results if it is there.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from bench import ONCE, STATIC, TENFOLD, Bench, parser_for
from pages import write_benchmarks
from results import Row

SCALED_CASES = ("minilm", "distilbert", "vit", "resnet50")


def once(bench: Bench, case: str) -> Row:
    known = {} if bench.options.again else bench.results.get(case, STATIC)
    return known or bench.run_calibrant(case, ONCE, "--precision", "static")


def tenfold(bench: Bench, case: str) -> Row:
    with TemporaryDirectory(dir=bench.work) as folder:
        samples = bench.resized(case, "calib", 10, Path(folder))
        return bench.run_calibrant(case, TENFOLD, "--precision", "static", "--data", samples)


def main() -> None:
    bench = Bench(options := parser_for(__doc__, SCALED_CASES, timed=False).parse_args())
    if options.cases:
        bench.note_setting("scaling")
    for case in options.cases:
        for name, measure in ((ONCE, once), (TENFOLD, tenfold)):
            if bench.wants(case, name):
                bench.results.put(case, name, measure(bench, case))
    print(write_benchmarks(bench))


if __name__ == "__main__":
    main()
