"""Whether a plan that the search accepted and the gate refused is worth a safer one."""

import math
from typing import NamedTuple

from calibrant.config.quantization import SearchOptions
from calibrant.gate.advice import INACCURATE
from calibrant.gate.in_use import JOINED
from calibrant.gate.verdict import Verdict
from calibrant.quant.spec.choice import Choice
from calibrant.records import Ref
from calibrant.store.objects import Store

# The second plan has at most this share of the first one's error.
SAFER = 0.5


class SecondTry(NamedTuple):
    options: SearchOptions
    note: str


def safer_search(store: Store, *, choice: Ref, verdict: Ref, options: SearchOptions) -> SecondTry | None:
    """The margin shrinks by as much as the gate's rows were harder than the choosing rows.

    None where accuracy was not all that failed: a safer plan is neither faster nor smaller.
    """
    judged = Verdict.get(store, verdict)
    failed = {check.name for check in judged.checks if check.is_failure}
    chosen = next((trial for trial in Choice.get(store, choice).trials if trial.chosen), None)
    is_inaccurate = failed & INACCURATE or any(JOINED in failure for failure in judged.failures)
    if not (is_inaccurate and failed <= INACCURATE | {"in_use"} and chosen and 0 < chosen.budget_share < 1):
        return None
    found = judged.budget_share
    shrink = min(SAFER, options.margin / found) if found and found < math.inf else SAFER
    return SecondTry(
        options.model_copy(update={"margin": chosen.budget_share * shrink}),
        f"The gate refused the first plan, so the search looked for a safer one. The first had {judged.failures[0]}.",
    )
