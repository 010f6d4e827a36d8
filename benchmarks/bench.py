"""What the scripts share: their options, the built suite, and making and judging a model."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from calibrant.runtime.machine import machine
from processes import HERE, measured, output_of
from results import Results, Row
from suite.cases import describe, split_path

CASES = ("minilm", "distilbert", "vit", "resnet50", "mobilenetv2", "mobilenetv3", "distilgpt2")
# No constant of Calibrant was chosen on these.
UNTUNED = ("dinov2", "roberta", "resnet18")
AUTO, STATIC, CONTROL = "calibrant", "calibrant-static", "nncf-accuracy-control"
FULL_BIAS, QUARK = "nncf-full-bias-correction", "quark-adaquant"
PEERS = ("ort-default", "ort-static", "ort-dynamic", "nncf", FULL_BIAS, CONTROL, QUARK)
QUANTIZERS = (AUTO, STATIC, *PEERS)
OPENVINO_OURS, OPENVINO_NNCF = "openvino-calibrant", "openvino-nncf"
ONCE, TENFOLD = "samples-x1", "samples-x10"
CALIBRANT = (sys.executable, "-P", "-m", "calibrant")
VERSIONS = (
    "import sys; from importlib.metadata import version; print(*(f'{n} {version(n)}' for n in sys.argv[1:]), sep=', ')"
)


def absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()


def parser_for(description: str | None, cases: Sequence[str], timed: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    option = parser.add_argument
    option("--data", type=absolute, help="the data folder, needed until the cases are built")
    option("--cache", type=absolute, default="~/.cache/calibrant-suite", help="for the suite's environment and cases")
    option("--work", type=absolute, help="for results.jsonl and the models (default: CACHE/results)")
    option("--docs", type=absolute, default=HERE.parent / "docs", help="the folder of the pages to fill")
    option(
        "--cases",
        nargs="*",
        choices=(*CASES, *UNTUNED),
        default=cases,
        help="with no names, only the tables are written",
    )
    option("--again", action="store_true", help="measure what is selected even if it has a result")
    if timed:
        option("--timing-seconds", type=float, default=6, help="for each model's speed-up")
    return parser


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.cache = options, options.cache
        self.work = options.work or self.cache / "results"
        self.python = self.cache / "venv/bin/python"
        for variable in [name for name in os.environ if name.startswith(("PREFECT_API", "MLFLOW_TRACKING"))]:
            del os.environ[variable]
        self._build()
        self.work.mkdir(parents=True, exist_ok=True)
        self.results = Results(self.work / "results.jsonl")

    def _build(self) -> None:
        data = self.options.data
        missing = [case for case in self.options.cases if not (self.cache / case / "case.json").exists()]
        if missing and not (data and data.is_dir()):
            sys.exit(f"To build {', '.join(missing)}, give the data folder with --data. See docs/benchmarks.md.")
        if self.options.cases:
            output_of(HERE / "suite/setup", self.cache)
        if missing:
            output_of(self.python, "-m", "suite.build", data, self.cache, *missing)

    def wants(self, case: str, name: str) -> bool:
        return self.options.again or not self.results.get(case, name)

    def model(self, case: str, name: str) -> Path:
        return self.work / case / f"{name}.onnx"

    def _cleared(self, case: str, name: str) -> Path:
        out = self.model(case, name)
        out.parent.mkdir(exist_ok=True)
        for stale in out.parent.glob(f"{out.name}*"):
            stale.unlink()
        return out

    def note_setting(self, script: str, *settings: object, packages: Sequence[str] = ()) -> None:
        """Records where the figures that follow are measured."""
        ours = output_of(sys.executable, "-P", "-c", VERSIONS, "calibrant", *packages)
        theirs = output_of(self.python, "-c", VERSIONS, "onnxruntime", "nncf")
        setting = {
            "machine": machine(),
            "versions": f"{ours.strip()}, {theirs.strip()}",
            "command": " ".join(["python", f"benchmarks/{script}.py", "--data DATA", *map(str, settings)]),
        }
        self.results.put("setting", script, setting)

    def resized(self, case: str, split: str, factor: float, folder: Path) -> Path:
        source = split_path(self.cache / case, split)
        output_of(self.python, "-m", "suite.resize", source, factor, folder / source.name)
        return folder / source.name

    def run_peer(self, case: str, peer: str, cap: int = 0) -> Row:
        python = self.python
        if peer == QUARK:
            output_of(HERE / "suite/setup", self.cache, "quark")
            python = self.cache / "quark/bin/python"
        done = measured(python, "-m", "suite.peers", self.cache / case, peer, self._cleared(case, peer), cap)
        if done.code == -signal.SIGALRM:
            return {"capped": True, "seconds": cap, "peak_gb": done.peak_gb}
        if done.code:
            return {"error": done.last_words}
        return json.loads(done.stdout.splitlines()[-1]) | {"peak_gb": done.peak_gb}

    def run_calibrant(self, case: str, name: str, *options: object, home: Path | None = None) -> Row:
        """On a fresh home unless one is given. A later option overrides an earlier one."""
        folder, out = self.cache / case, self._cleared(case, name)
        job = [folder / "model.onnx", "--data", split_path(folder, "calib"), "--eval", split_path(folder, "eval")]
        job += ["--metric", "perplexity"] if describe(folder)["task"] == "language" else []
        with TemporaryDirectory(dir=self.work) as fresh:
            done = measured(*CALIBRANT, "run", *job, "--out", out, "--home", home or fresh, "--json", *options)
            if done.code not in (0, 3):
                return {"error": done.last_words}
            result = json.loads(done.stdout)
            if done.code:  # a model that fails the gate is not written, but is judged all the same
                output_of(*CALIBRANT, "export", "latest", "--allow-failed", "--home", home or fresh, "--out", out)
        names = [step["name"] for step in result["steps"]]
        making = result["steps"][: names.index("emit") + 1]
        return {
            "verdict": result["status"],
            "integer_multiply_share": result["metrics"]["integer_multiply_share"],
            "seconds": done.seconds,
            "steps_seconds": round(sum(step["seconds"] for step in making if step["name"] != "reference"), 1),
            "peak_gb": done.peak_gb,
            "steps": {step["name"]: step["seconds"] for step in result["steps"] if step["seconds"] >= 0.1},
            "idle_steps": [step["name"] for last, step in pairwise(making) if step["artifact"] == last["artifact"]],
        }

    def judge(
        self, case: str, names: Sequence[str], *options: object, timed: bool = True, in_openvino: bool = False
    ) -> None:
        """If any of these models is new, scores it and times them all, so that their speed-ups are of one sitting."""
        rows = {name: self.results.get(case, name) for name in names}
        made = {name: row for name, row in rows.items() if row and not {"error", "capped"} & row.keys()}
        new = [self.model(case, name) for name, row in made.items() if "sqnr_db" not in row]
        known = [self.model(case, name) for name, row in made.items() if "sqnr_db" in row]
        if not new:
            return
        judge = (sys.executable, "-m", "suite.openvino_judge") if in_openvino else (self.python, "-m", "suite.judge")
        timing = ["--time-only", *known, "--seconds", self.options.timing_seconds] if timed else ["--seconds", 0]
        for figures in map(json.loads, output_of(*judge, self.cache / case, *new, *timing, *options).splitlines()):
            name = figures.pop("model")
            self.results.put(case, name, made[name] | figures)
