"""Settings of where steps run and where runs are logged."""

from pydantic import Field

from calibrant.config.section import Section


class ExecutionOptions(Section):
    """Where the steps run."""

    dask: str | None = Field(default=None, pattern=r"^(local|(tcp|tls)://[^\s@/?]+)$")
    """A Dask scheduler's address such as `tcp://host:8786`, or `local` for a cluster on this machine."""
    shard_rows: int = Field(default=512, ge=1)
    """Rows in a shard of calibration or validation. Calibration is cut the same way without Dask."""


class TrackingOptions(Section):
    """Where runs go in MLflow. `MLFLOW_TRACKING_URI` names the server."""

    experiment: str = Field(default="calibrant", min_length=1, max_length=200)
    """The experiment that holds the job's runs."""
