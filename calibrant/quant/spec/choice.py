"""The search's result: a precision for each layer, and the trials that led to it."""

from pydantic import Field

from calibrant.quant.spec.precision import Precision, Precisions
from calibrant.records import Record
from calibrant.store.documents import Document


class Trial(Record):
    """One plan, measured on the choosing rows."""

    layers: dict[Precision, int]
    """How many layers have each precision."""
    predicted_speedup: float | None
    """Over float compute, from the cost table. None where no timing entered."""
    sqnr_db: float
    budget_share: float = Field(alias="strain")
    """The error over what the gate allows."""
    accepted: bool
    chosen: bool = False


class Choice(Document):
    precisions: Precisions = Field(alias="rungs")
    reasons: dict[str, str]
    """For each layer that is below the best precision asked for."""
    sensitivity: dict[str, float]
    """The noise, over the outputs' signal power, that each layer alone adds at its lowest precision. May be empty."""
    trials: tuple[Trial, ...]
    notes: tuple[str, ...] = ()
    busy: bool = False
    """Whether a plan lost a race on a busy machine."""
