"""Calibrant from Python."""

# Tools that read signatures, as Prefect does, would evaluate the names that only type checkers import.
from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from calibrant.config.job import IN_MEMORY
from calibrant.config.loading import is_job_file, load_job
from calibrant.config.quantization import PrecisionSetting
from calibrant.errors import GateError, InputError
from calibrant.flows.launch import launch
from calibrant.results import Result
from calibrant.store.claims import ClaimingStore

if TYPE_CHECKING:
    import onnx

Place = str | os.PathLike[str]


def quantize(
    model: Place | onnx.ModelProto,
    data: object = None,
    *,
    eval: object = None,
    label: str | None = None,
    metric: str | None = None,
    target: str | Sequence[str] | None = None,
    precision: PrecisionSetting | None = None,
    max_size: float | str | None = None,
    out: Place | None = None,
    home: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    check: bool = True,
) -> Result:
    """Runs the flow of `calibrant run`, as a subflow if a Prefect flow calls it. No argument is changed.

    Args:
        model: A file or a folder, its `hf://`, `models:/` or bucket's address, a job file, or a model in memory.
        data: A file, a folder or a glob; or an array, a dict of arrays, an Arrow table, a DataFrame, a list of
            texts or an iterable of batches.
        eval: Samples for the gate, in the same forms. By default a part of `data` is held out.
        settings: Any other settings, with nested or dotted keys: `{"gate.max_kl": 0.01}`.
        check: Whether a failed gate is raised. If not, see `Result.passed`.

    The other arguments are the options of `calibrant run`.

    Raises:
        InputError: The model, the data or the settings cannot be used.
        GateError: The model did not pass. Its `result` has the figures.
        CalibrantError: The base of both, and any other failure of the run.
    """
    named = {"label": label, "metric": metric, "target": target, "precision": precision, "out": out, "home": home}
    return _run({"model": model, "data": data, "eval": eval}, named | {"max_size": max_size}, settings, check=check)


def check(
    model: Place | onnx.ModelProto,
    candidate: Place | onnx.ModelProto,
    data: object = None,
    *,
    label: str | None = None,
    metric: str | None = None,
    target: str | Sequence[str] | None = None,
    max_size: float | str | None = None,
    out: Place | None = None,
    home: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    check: bool = True,
) -> Result:
    """Runs the flow of `calibrant check`: puts any quantizer's model through the gate, on all rows of `data`.

    The arguments, the result and the errors are those of `quantize`.
    """
    named = {"label": label, "metric": metric, "target": target, "max_size": max_size, "out": out, "home": home}
    return _run({"model": model, "candidate": candidate, "data": data}, named, settings, check=check)


def _run(
    given: dict[str, object], named: Mapping[str, object], settings: Mapping[str, Any] | None, *, check: bool
) -> Result:
    """`given` are the arguments that may be objects in memory."""
    model = given["model"]
    file = Path(model) if isinstance(model, str | os.PathLike) and is_job_file(model) else None
    given = given | {"model": None if file else model}
    in_memory = {key: value for key, value in given.items() if not isinstance(value, str | os.PathLike | None)}
    named = {**given, **dict.fromkeys(in_memory, IN_MEMORY), **named}
    job = load_job(file, settings or {}, {key: value for key, value in named.items() if value is not None})
    with ExitStack() as stack:
        for key in in_memory.keys() & {"model", "candidate"}:
            in_memory[key] = stack.enter_context(_saved(in_memory[key], job.home))
        try:
            return launch(job, in_memory)
        except GateError as error:
            if check or error.result is None:
                raise
            return error.result


@contextmanager
def _saved(model: object, home: Path) -> Iterator[Path]:
    """A file of the model. `onnx.save` would empty the caller's weights, or stop at 2 GiB."""
    import onnx
    import onnx_ir as ir

    from calibrant.store.graphs import INLINE_BYTES
    from calibrant.store.map_types import from_proto

    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"The model is a {type(model).__name__}. Give a path, an address or an onnx.ModelProto.")
    store = ClaimingStore(home)
    with store.lease(), TemporaryDirectory(dir=store.scratch) as folder:
        graph, path = from_proto(model), Path(folder, "model.onnx")
        weights = (value.const_value for part in graph.graphs() for value in part.initializers.values())
        if any(isinstance(weight, ir.ExternalTensor) for weight in weights):
            raise InputError("The ModelProto was loaded without its external weights. Give the model's path instead.")
        ir.save(graph, path, external_data="model.data", size_threshold_bytes=INLINE_BYTES)
        yield path
