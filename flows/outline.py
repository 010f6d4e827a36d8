"""The flow's steps in order, worked out from the settings alone. A test holds it to what the flow does."""

from calibrant.config.job import Job
from calibrant.passes.pipeline import pass_names
from calibrant.targets.table import load_target


def passes_of(job: Job) -> tuple[str, ...]:
    """The targets share one float graph, so a pass that any of them cannot take is left out."""
    unfit = [name for target in job.target for name in load_target(target).skips_passes]
    return pass_names(job.passes.model_copy(update={"skip": (*job.passes.skip, *unfit)}))


def step_names(job: Job) -> list[str]:
    """For one model and target. Refuses an unknown target or pass. Data of many rows adds shards of `calibrate`."""
    return [
        *("load-model", "load-data", *(["load-eval"] if job.eval else []), "split"),
        *passes_of(job),
        *("plan", "choosing-reference", "reference", "check-passes", "calibrate", "merge-statistics", "fit"),
        *(["costs", "sensitivity"] if job.precision == "auto" else []),
        *("search", "emit", "coverage", "accuracy", "depth", "speed"),
        *("plan-memory-fp32", "plan-memory-int8", "verdict"),
    ]
