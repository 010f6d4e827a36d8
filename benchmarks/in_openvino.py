"""Calibrant's `openvino` target beside NNCF, both run and timed in OpenVINO. Fills docs/benchmarks.md.

    python benchmarks/in_openvino.py --data DATA

It needs Calibrant's `openvino` extra. NNCF's model is taken from run.py's results if it is there.
"""

from bench import OPENVINO_NNCF, OPENVINO_OURS, Bench, parser_for
from pages import write_benchmarks
from results import Row

OPENVINO_CASES = ("distilbert", "resnet50", "mobilenetv2", "mobilenetv3")


def nncf_model(bench: Bench, case: str) -> Row:
    if not bench.results.get(case, "nncf"):
        bench.results.put(case, "nncf", bench.run_peer(case, "nncf"))
    link = bench.model(case, OPENVINO_NNCF)
    link.unlink(missing_ok=True)
    link.symlink_to(bench.model(case, "nncf").name)
    return {key: value for key, value in bench.results.get(case, "nncf").items() if key == "error"}


def main() -> None:
    bench = Bench(options := parser_for(__doc__, OPENVINO_CASES).parse_args())
    if options.cases:
        bench.note_setting("in_openvino", "--timing-seconds", f"{options.timing_seconds:g}", packages=["openvino"])
    for case in options.cases:
        if bench.wants(case, OPENVINO_NNCF):
            bench.results.put(case, OPENVINO_NNCF, nncf_model(bench, case))
        if bench.wants(case, OPENVINO_OURS):
            bench.results.put(case, OPENVINO_OURS, bench.run_calibrant(case, OPENVINO_OURS, "--target", "openvino"))
        bench.judge(case, (OPENVINO_OURS, OPENVINO_NNCF), in_openvino=True)
    print(write_benchmarks(bench))


if __name__ == "__main__":
    main()
