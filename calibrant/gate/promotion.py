"""Whether a model that passed the gate takes the place of the one in service."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from calibrant.config.job import Job
from calibrant.config.operations import RegistryOptions
from calibrant.errors import CalibrantError, InputError
from calibrant.evaluate.reference import Reference
from calibrant.gate.head_to_head import HeadToHead, comparable_metric, compare_models
from calibrant.modelio.load import load_model
from calibrant.records import Ref
from calibrant.results import Champion, Registration, StepUse
from calibrant.store.objects import Store
from calibrant.store.steps import read_step
from calibrant.targets.table import Target

# Errors this far below the gate's limit are rounding, and their ratio means nothing.
NEGLIGIBLE_SHARE = 1e-4


class Promotion(NamedTuple):
    promote: bool
    reason: str


@dataclass(frozen=True)
class Challenger:
    """A version that has just been registered."""

    name: str
    version: int
    source: str
    emitted: Ref
    reference: Ref
    target: Target

    def seek_alias(
        self, store: Store, job: Job, *, find_champion: Callable[[], Champion | None], fetch: Callable[[str], Path]
    ) -> Registration:
        champion = find_champion()
        if champion is None:
            promote, reason = True, "no other version had it"
        elif champion.version == self.version:
            promote, reason = False, "it is the serving model, byte for byte"
        else:
            promote, reason = self._challenge(store, job, champion, fetch)
        if promote and find_champion() != champion:
            promote, reason = False, "the alias was moved while the two were compared"
        place = "takes" if promote else "keeps" if champion and champion.version == self.version else "does not take"
        message = f"Version {self.version} of {self.name} {place} the alias {job.registry.alias}: {reason}."
        return Registration(name=self.name, version=self.version, promoted=promote, message=message)

    def _challenge(self, store: Store, job: Job, champion: Champion, fetch: Callable[[str], Path]) -> Promotion:
        has_metric = comparable_metric(Reference.get(store, self.reference)) is not None
        contest, same_source = None, champion.source == self.source
        if has_metric or same_source:
            # The alias may be on a model that is not ONNX at all.
            with suppress(InputError):
                serving = fetch(f"models:/{self.name}/{champion.version}")
                contest = compare_models(
                    store,
                    champion=store.path(load_model(store, serving, float_only=False)) if serving.is_dir() else serving,
                    challenger=store.path(self.emitted),
                    reference=self.reference,
                    runtime=self.target.runtime,
                    options=job.gate,
                )
        return decide(contest, job.registry, has_metric=has_metric, same_source=same_source)


def source_digest(store: Store, loading: StepUse) -> str:
    """Of the user's files, not of the stored graph, which another version of Calibrant may write otherwise."""
    loaded = read_step(store.steps / f"{loading.key}.json")
    if loaded is None:
        raise CalibrantError("The record of the source model was removed during the run. Run the job again.")
    return hashlib.sha256(" ".join(loaded.inputs["sha256"]).encode()).hexdigest()


def decide(contest: HeadToHead | None, options: RegistryOptions, *, has_metric: bool, same_source: bool) -> Promotion:
    """`contest` is None when the serving model cannot be run on the new one's rows."""
    if not (has_metric or same_source):
        return Promotion(True, "it comes from a new source model, and there is no task metric to compare them by")
    if contest is None:
        return Promotion(False, "the serving model cannot be run on the same rows; if that is meant, move the alias")
    if metric := contest.metric:
        return Promotion(
            metric.loss <= options.tolerance,
            f"its {metric.name} is {metric.other:.4g} against {metric.base:.4g} on the same {metric.rows} rows "
            f"(it may lose {options.tolerance:.2%})",
        )
    new, serving = contest.challenger_budget_share, contest.champion_budget_share
    return Promotion(
        new <= serving * (1 + options.fidelity_tolerance) + NEGLIGIBLE_SHARE,
        f"its error against FP32 is {new:.3g} of the gate's limit, against {serving:.3g} on the same rows "
        f"(it may be {options.fidelity_tolerance:.0%} larger)",
    )
