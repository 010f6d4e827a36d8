"""Settings of unattended runs: schedules, the model registry and how long runs are kept."""

import math
import re
from datetime import timedelta
from typing import Self
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from calibrant.config.section import Section
from calibrant.errors import InputError

UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def plain_name(text: str) -> str:
    """Without the characters that a registered model's name, or its address, cannot have."""
    return re.sub(r"[/:@?#%\s]", "-", text)


class ScheduleOptions(Section):
    """When `calibrant serve` starts a run. With neither `cron` nor `interval`, only when triggered."""

    cron: str | None = None
    """A cron line, such as `0 3 * * 1`."""
    interval: timedelta | None = Field(default=None, ge=timedelta(seconds=1), le=timedelta(days=3660))
    """Time between runs: seconds, or a number with a unit: `30m`, `6h`, `7d`."""
    timezone: str = "UTC"
    """The IANA time zone that the schedule is read in, such as `Europe/Warsaw`."""

    @field_validator("interval", mode="before")
    @classmethod
    def _read_units(cls, given: object) -> object:
        if isinstance(given, str) and (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", given)):
            return float(match[1]) * UNIT_SECONDS[match[2]]
        return given

    @field_validator("timezone")
    @classmethod
    def _is_known(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except KeyError, ValueError, OSError:
            raise ValueError(f"{name!r} is not an IANA time zone such as Europe/Warsaw") from None
        return name

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if self.cron is not None and self.interval is not None:
            raise ValueError("give either cron or interval, not both")
        return self


class RegistryOptions(Section):
    """Where a passed model goes in MLflow's model registry."""

    name: str | None = Field(None, pattern=r"^[^/:@?#%\s]([^/:@?#%\n]*[^/:@?#%\s])?$", max_length=200)
    """The registered model. A served job defaults to `<job>-int8`; any other run registers only when this is set."""
    alias: str = Field("champion", pattern=r"^[\w-]+$", max_length=255)
    """The alias that marks the model in service."""
    tolerance: float = Field(0.002, ge=0)
    """How much of the serving model's task score, as a share of it, a new model may lose and still take the alias."""
    fidelity_tolerance: float = Field(0.1, ge=0)
    """Without a task metric: by what share a new model's error against FP32 may exceed the serving model's."""

    @field_validator("alias")
    @classmethod
    def _is_free(cls, alias: str) -> str:
        if alias.lower() == "latest" or (alias[0] in "vV" and alias[1:].isdigit()):
            raise ValueError("MLflow reserves `latest` and names like `v1`")
        return alias


class RetentionOptions(Section):
    """Which runs `gc` keeps. A run stays if either rule keeps it; runs of registered models always stay."""

    keep_days: float = Field(30, ge=0, le=36500)
    """Keep the runs of this many days."""
    keep_runs: int = Field(10, ge=0)
    """Keep this many of the latest runs."""

    @classmethod
    def of(cls, keep_days: float | None, keep_runs: int | None) -> Self:
        """A rule that is given alone is the only rule."""
        if keep_days is None and keep_runs is None:
            return cls()
        if keep_days is not None and math.isnan(keep_days):
            raise InputError("--keep-days takes a number of days.")
        return cls(keep_days=min(keep_days or 0, 36500), keep_runs=keep_runs or 0)
