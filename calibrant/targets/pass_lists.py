"""Which float passes each of a job's targets gets."""

from calibrant.config.job import Job
from calibrant.passes.pipeline import pass_names
from calibrant.targets.table import Target, load_target


def pass_lists(job: Job) -> dict[tuple[str, ...], list[Target]]:
    """Each list of passes, with the targets that share it. Refuses an unknown target or pass."""
    lists: dict[tuple[str, ...], list[Target]] = {}
    unwanted = ["skip-unpooled-padding"] if job.reading.padded_outputs == "read" else []
    for target in map(load_target, job.target):
        options = job.passes.model_copy(update={"skip": (*job.passes.skip, *target.skips_passes, *unwanted)})
        lists.setdefault(pass_names(options), []).append(target)
    return lists
