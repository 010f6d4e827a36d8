"""What each method of the fit is worth: SQNR on the eval split with one off at a time. Fills docs/recipe.md.

    python benchmarks/ablation.py --data DATA

Every run has `--precision static` and an open gate, so no layer is moved to a higher precision. A case's runs share
a home, and with it their calibration. Nothing is timed, so the machine may be busy.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from bench import CASES, Bench, parser_for
from calibrant.config.quantization import FitOptions
from results import Results
from tables import fill, table, with_setting

DEFAULTS = "defaults"
SWITCHES = [f"fit.{name}=false" for name, field in FitOptions.model_fields.items() if field.default is True]
PASSES = ("fold-batchnorm", "fuse-hardswish", "unflatten-gemm", "fold-scales", "drop-unread-rows", "skip-padding")
SKIPS = {f"passes.skip={name}": name for name in PASSES}
VARIANTS = ("fit.ranges=minmax", "calibration.noisy_share=0", *SWITCHES, *SKIPS)
OPEN_GATE = (
    "gate.max_kl=1e9",
    "gate.min_sqnr_db=-300",
    "gate.min_worst_sqnr_db=-300",
    "gate.min_agreement=0",
    "gate.min_int8_share=0",
    "gate.metric.name=none",
    "gate.timing.seconds=0.001",
)
# The gate's rows decide nothing here, so it gets few.
GATE_SHARE = 0.1


def key(variant: str) -> str:
    return f"ablation-{variant}"


def ablate(bench: Bench, case: str, variants: list[str]) -> None:
    wanted = [variant for variant in (DEFAULTS, *variants) if bench.wants(case, key(variant))]
    with TemporaryDirectory(dir=bench.work) as folder:
        options = ["--precision", "static", "--eval", bench.resized(case, "eval", GATE_SHARE, Path(folder))]
        for variant in wanted:
            if SKIPS.get(variant) in bench.results.get(case, key(DEFAULTS)).get("idle_steps", ()):
                continue
            settings = [f"--set={setting}" for setting in (*OPEN_GATE, variant) if setting != DEFAULTS]
            row = bench.run_calibrant(case, key(variant), *options, *settings, home=Path(folder, "home"))
            bench.results.put(case, key(variant), row)
    bench.judge(case, [key(variant) for variant in (DEFAULTS, *VARIANTS)], "--split", "eval", timed=False)


def cell(results: Results, case: str, variant: str) -> str:
    row, defaults = results.get(case, key(variant)), results.get(case, key(DEFAULTS))
    if "sqnr_db" not in row or "sqnr_db" not in defaults:
        return "fails" if "error" in row else ""
    return f"{row['sqnr_db']:.1f}" if variant == DEFAULTS else f"{row['sqnr_db'] - defaults['sqnr_db']:+.1f}"


def ablation_table(results: Results) -> str:
    cases = [case for case in CASES if results.get(case, key(DEFAULTS))]
    cells = {variant: [cell(results, case, variant) for case in cases] for variant in (DEFAULTS, *VARIANTS)}
    rows = [["SQNR with `--precision static`, dB", *cells.pop(DEFAULTS)]]
    rows += [[f"Change with `{variant}`", *row] for variant, row in cells.items() if any(row)]
    return table(("", *cases), rows)


def main() -> None:
    parser = parser_for(__doc__, CASES, timed=False)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    bench = Bench(options := parser.parse_args())
    if options.cases:
        bench.note_setting("ablation")
    for case in options.cases:
        ablate(bench, case, options.variants)
    print(text := with_setting(bench.results, "ablation", ablation_table(bench.results)))
    fill(options.docs / "recipe.md", "ablation", text)


if __name__ == "__main__":
    main()
