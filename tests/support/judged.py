"""A home with a passed and a failed run, of a model whose names would be markup if they were not escaped."""

import numpy as np
import onnx
from support.flow import tiny_model, tiny_samples, write_tiny_job

from calibrant.config.loading import load_job
from calibrant.errors import GateError
from calibrant.flows.launch import launch

MARKUP = '<img src=x onerror="document.title=1">[red]\x1b[2J</script>'
SHOWN = MARKUP.replace("\x1b", r"\x1b")


def judged_runs(folder, home):
    """The failed run is judged on rows far larger than those that it was calibrated on, and has no safer plan."""
    model = tiny_model()
    model.graph.node[0].name = MARKUP
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = f"{MARKUP} out"
    np.savez(folder / "large.npz", x=8 * tiny_samples(40, seed=1)["x"])
    results = {}
    for name, settings in {
        "good": {"registry.name": "tiny"},
        "bad": {"eval": "large.npz", "gate.min_int8_share": 0.95},
    }.items():
        job = write_tiny_job(folder, name=name, home=home, **settings)
        onnx.save(model, folder / "model.onnx")
        try:
            results[name] = launch(load_job(job))
        except GateError as error:
            results[name] = error.result
    return results["good"], results["bad"]
