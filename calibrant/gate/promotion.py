"""Whether a model that passed the gate takes the place of the one in service."""

from typing import NamedTuple

from calibrant.config.operations import RegistryOptions
from calibrant.gate.head_to_head import HeadToHead

# Errors this far below the gate's limit are rounding, and their ratio means nothing.
NEGLIGIBLE_SHARE = 1e-4


class Promotion(NamedTuple):
    promote: bool
    reason: str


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
