"""Calibrant turns an FP32 ONNX model into an INT8 one that is measured to be accurate and fast."""

import os
from typing import TYPE_CHECKING, Any

from calibrant.errors import CalibrantError, GateError, InputError

if TYPE_CHECKING:
    from calibrant.api import check, quantize
    from calibrant.results import Result

__all__ = ["CalibrantError", "GateError", "InputError", "Result", "check", "quantize"]

# These libraries read their switches when they are imported, and child processes inherit them.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_DISABLE_AGENT_HINT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)


def __getattr__(name: str) -> Any:
    """The command line starts here too, and must not wait for the engine's imports."""
    if name not in __all__:
        raise AttributeError(f"module 'calibrant' has no attribute {name!r}")
    from calibrant import api

    return getattr(api, name)
