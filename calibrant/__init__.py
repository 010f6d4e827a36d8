"""Calibrant turns an FP32 ONNX model into an INT8 one that is measured to be accurate and fast."""

import os

# These libraries read their switches when they are imported, and child processes inherit them.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_DISABLE_AGENT_HINT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
