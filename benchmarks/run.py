"""Runs Calibrant and its peers on the suite, one process at a time, and fills docs/benchmarks.md.

    python benchmarks/run.py --data DATA

Whatever already has a result is skipped, so an interrupted run goes on where it stopped.
"""

from bench import AUTO, CASES, CONTROL, QUANTIZERS, QUARK, STATIC, Bench, parser_for
from calibrant.runtime.machine import cpu_features
from pages import write_benchmarks
from results import Row
from suite.cases import describe

SEARCH_CASES = ("mobilenetv3", "vit")


def applies(bench: Bench, case: str, name: str) -> bool:
    is_cnn = describe(bench.cache / case)["family"] == "cnn"
    if name == "ort-dynamic":  # in a CNN it reaches the classifier head alone
        return not is_cnn
    if name == QUARK:
        return is_cnn
    return name != CONTROL or case in SEARCH_CASES


def make(bench: Bench, case: str, name: str) -> Row:
    if name in (AUTO, STATIC):
        return bench.run_calibrant(case, name, *(["--precision", "static"] if name == STATIC else []))
    return bench.run_peer(case, name, bench.options.cap if name == CONTROL else 0)


def main() -> None:
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, default=QUANTIZERS)
    parser.add_argument("--cap", type=int, default=600, help="seconds for NNCF's accuracy control; 0 for no limit")
    options = parser.parse_args()
    bench, may_saturate = Bench(options), "X86" in cpu_features() and "vnni" not in cpu_features()
    if options.cases:
        bench.note_setting("run", "--cap", options.cap, "--timing-seconds", f"{options.timing_seconds:g}")
    for case in options.cases:
        for name in options.quantizers:
            if applies(bench, case, name) and bench.wants(case, name):
                bench.results.put(case, name, make(bench, case, name))
        bench.judge(case, QUANTIZERS, *["--precise"] * may_saturate)
        write_benchmarks(bench)
    print(write_benchmarks(bench))


if __name__ == "__main__":
    main()
