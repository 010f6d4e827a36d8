"""The options that describe a job, as `run` and `plan` take them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calibrant.config.metrics import METRIC_NAMES

if TYPE_CHECKING:
    from calibrant.config.job import Job


def _option(name: str, metavar: str, text: str) -> object:
    return typer.Option(name, metavar=metavar, help=text)


Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX file or folder (also hf://, models:/, s3://, gs://, az://), or JOB.yaml."
    ),
]
Data = Annotated[str | None, _option("--data", "CALIB", "Samples to calibrate on: a file, a folder or a quoted glob.")]
Eval = Annotated[str | None, _option("--eval", "EVAL", "Samples for the gate. Default: a part of --data, held out.")]
Label = Annotated[str | None, _option("--label", "COLUMN", "The column of labels. Default: the one named label.")]
Metric = Annotated[str | None, _option("--metric", "NAME", f"One of {METRIC_NAMES}.")]
Targets = Annotated[
    list[str] | None,
    _option("--target", "NAME", "ort-cpu (the default), openvino, openvino-fp32 or tensorrt. Repeat it for several."),
]
Precision = Annotated[
    str | None,
    _option("--precision", "NAME", "static, dynamic, blocks8 or weights. auto (the default) searches on this machine."),
]
MaxSize = Annotated[
    str | None,
    _option("--max-size", "SIZE", "The most accurate model that fits in 90MB, say, or in 0.2 of the source."),
]
Out = Annotated[str | None, _option("--out", "PLACE", "The file or folder to write if the model passes.")]
Assignments = Annotated[list[str] | None, _option("--set", "KEY=VALUE", "Any setting, such as gate.max_kl=0.01.")]


def job_from(source: str, assignments: list[str] | None, **options: object) -> Job:
    """Named options win over `--set`, and both over the job file."""
    from calibrant.config.loading import is_job_file, load_job, parse_assignment

    file = Path(source) if is_job_file(source) else None
    named = {key: value for key, value in options.items() if value is not None} | ({} if file else {"model": source})
    return load_job(file, dict(map(parse_assignment, assignments or ())), named)
