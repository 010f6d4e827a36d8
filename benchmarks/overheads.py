"""What a run costs besides its steps, through the command line, Python and a schedule.

    python benchmarks/overheads.py [JOB.yaml] [--rounds N] [--json]

Without a job it makes a tiny model, where the overhead is nearly all there is. Each figure is the median of the rounds,
in seconds from the start of a new process to its end, on a home that has been used. A fresh run's figure is that time
less the sum of its steps. Run it on a quiet machine.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from calibrant.config.loading import load_job
from calibrant.runtime.machine import cpu_name
from calibrant.store.objects import Store
from calibrant.store.runs import all_runs
from calibrant.store.served import served

PYTHON = (sys.executable, "-P")
COMMAND = (*PYTHON, "-m", "calibrant")
FROM_PYTHON = "import sys, calibrant; calibrant.quantize(sys.argv[1], home=sys.argv[2])"
BARE = """
import sys, mlflow, prefect

@prefect.task
def step():
    return 1

@prefect.flow
def bare():
    mlflow.set_tracking_uri(f"sqlite:///{sys.argv[1]}/mlflow.db")
    with mlflow.start_run():
        mlflow.log_metric("step", step())

bare()
"""
FRESH, REPEAT = "outside the steps", "a repeat"


def tiny_job(folder: Path) -> Path:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> tiny (float[batch, 128] x) => (float[batch, 128] y) {y = MatMul(x, w)}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=(128, 128)).astype("f"), "w"))
    onnx.save(model, folder / "tiny.onnx")
    np.save(folder / "rows.npy", random.normal(size=(200, 128)).astype("f"))
    (folder / "tiny.yaml").write_text("model: tiny.onnx\ndata: rows.npy\nprecision: static\n")
    return folder / "tiny.yaml"


def timed(*command: object, **environment: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"A run ended with code {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start


def bare_seconds(folder: Path, rounds: int) -> float:
    """One trivial task in a flow and an MLflow run, by the libraries' defaults. The first round makes the databases."""
    folder.mkdir()
    (script := folder / "bare.py").write_text(BARE)
    prefect = {"PREFECT_HOME": str(folder), "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120"}
    return statistics.median([timed(*PYTHON, script, folder, **prefect) for _ in range(rounds + 1)][1:])


def measure(home: Path, rounds: int, fresh: Callable[[], float], repeat: Callable[[], float]) -> dict[str, float]:
    figures: dict[str, list[float]] = {FRESH: [], REPEAT: []}
    for _ in range(rounds):
        for made in ("steps", "objects"):
            shutil.rmtree(home / "store" / made)
        figures[FRESH].append(fresh() - sum(step.seconds for step in all_runs(Store(home))[-1].steps))
        figures[REPEAT].append(repeat())
    return {name: statistics.median(seconds) for name, seconds in figures.items()}


@contextmanager
def serving(job: Path, home: Path) -> Iterator[None]:
    options = ["--home", str(home), "--prefect-port", "0", "--mlflow-port", "0"]
    with subprocess.Popen([*COMMAND, "serve", str(job), *options], stdout=subprocess.DEVNULL) as process:
        try:
            while not served(home):
                if process.poll() is not None:
                    sys.exit("`calibrant serve` did not start.")
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


def overheads(job: Path, folder: Path, rounds: int) -> dict[str, dict[str, float]]:
    home = folder / "home"

    def command() -> float:
        return timed(*COMMAND, "run", job, "--home", home)

    def python() -> float:
        return timed(*PYTHON, "-c", FROM_PYTHON, job, home)

    def trigger(*options: str) -> float:
        return timed(*COMMAND, "trigger", load_job(job).name, "--home", home, "--wait", *options)

    command()
    ways = {"command line": command, "Python": python}
    figures = {f"{way}, no server": measure(home, rounds, run, run) for way, run in ways.items()}
    with serving(job, home):
        trigger()
        figures |= {f"{way}, served": measure(home, rounds, run, run) for way, run in ways.items()}
        figures["triggered, served"] = measure(home, rounds, lambda: trigger("--force"), trigger)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", nargs="?", type=Path, help="a job file that passes the gate and has no schedule")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for variable in [name for name in os.environ if name.startswith(("PREFECT_API", "MLFLOW_TRACKING"))]:
        del os.environ[variable]
    with TemporaryDirectory() as name:
        folder = Path(name)
        bare = bare_seconds(folder / "bare", options.rounds)
        figures = overheads(options.job.resolve() if options.job else tiny_job(folder), folder, options.rounds)
    if options.json:
        print(json.dumps({"cpu": cpu_name(), "bare": bare, **figures}))
        return
    print(f"{cpu_name()}, {os.cpu_count()} cores. A bare Prefect flow with an MLflow run takes {bare:.1f} s.\n")
    print("| Started by | Outside the steps, s | Share of bare | A repeat, s |\n|---|---|---|---|")
    for way, seconds in figures.items():
        print(f"| {way} | {seconds[FRESH]:.1f} | {seconds[FRESH] / bare:.2f} | {seconds[REPEAT]:.1f} |")


if __name__ == "__main__":
    main()
