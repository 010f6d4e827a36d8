"""The check that the float passes, as a whole, kept the model's outputs."""

from calibrant.data.dataset import Dataset
from calibrant.errors import CalibrantError
from calibrant.passes.runner import guilty_pass
from calibrant.store.store import Ref, Store

ROWS = 2


def check_passes(store: Store, *, source: Ref, passes: list[tuple[str, Ref]], rows: Ref) -> Ref:
    """Gives the last pass's graph once it is known to compute what the source does."""
    guilty = guilty_pass(store, source, passes, Dataset(store, rows).typical_batch(ROWS).feeds)
    if guilty:
        raise CalibrantError(
            f"The pass {guilty!r} changed the model's outputs; its graph is {dict(passes)[guilty]}. "
            f"To go on without it, give --set passes.skip={guilty}."
        )
    return passes[-1][1]
