"""What a run gives back: to Python as it is, and to `--json` as JSON."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple, Self

from calibrant.records import Destination, Record, Ref

Status = Literal["running", "passed", "failed", "error"]


class StepUse(Record):
    """One step of one run."""

    name: str
    key: str
    artifact: Ref
    path: Path
    """The artifact's file."""
    seconds: float
    reused: bool


class Check(Record):
    name: str
    """Such as `kl`, `sqnr`, `worst_rows`, `ruined_row`, `finite`, `metric`, `in_use`, `int8_share` or `speed`."""
    passed: bool
    gated: bool = True
    """False for a figure that is only reported."""
    message: str
    budget_share: float | None = None
    """For a check of one output: its error over the error allowed."""
    caveat: str | None = None
    """What a reader must be told even if the check passes."""

    @property
    def is_failure(self) -> bool:
        return self.gated and not self.passed

    @property
    def mark(self) -> str:
        return "FAIL" if self.is_failure else "warn" if self.caveat else "pass" if self.gated else "info"


def deciding(checks: Iterable[Check]) -> list[Check]:
    """Failures, warnings, then the rest, each nearest to failing first. The worst output speaks for the others."""
    kinds: dict[object, list[Check]] = defaultdict(list)
    for index, check in enumerate(checks):
        kinds[index if check.budget_share is None else check.name].append(check)
    return sorted(
        map(_worst, kinds.values()),
        key=lambda check: (("FAIL", "warn", "pass", "info").index(check.mark), -(check.budget_share or 0)),
    )


def _worst(checks: list[Check]) -> Check:
    worst = max(checks, key=lambda check: check.budget_share or 0)
    if len(checks) == 1:
        return worst
    failing = f", of which {sum(check.is_failure for check in checks)} failed" * worst.is_failure
    return worst.model_copy(update={"message": f"{worst.message}, the worst of {len(checks)} outputs{failing}"})


class Champion(NamedTuple):
    """The registered version that has the alias."""

    version: int
    run_id: str | None
    source: str | None
    """A digest of the FP32 model's files. None for a version that Calibrant did not register."""


class Registration(Record):
    """A passed model's place in MLflow's registry."""

    name: str
    version: int
    promoted: bool
    """Whether this run moved the alias to it."""
    message: str


class Outcome(Record):
    """How one model fared for one target."""

    status: Status
    """`passed`, `failed` (the gate) or `error` (the run did not reach a verdict)."""
    error: str | None = None
    model: str
    target: str
    out: Destination | None = None
    """The file, folder or address that was written, if any."""
    oldest_runtime: str | None = None
    """For a file that was made for ONNX Runtime: the oldest version that it is known to load in."""
    mlflow_run_id: str | None = None
    tracking_uri: str
    run_url: str | None = None
    """The run's page in MLflow's UI."""
    model_uri: str | None = None
    """A passed model in MLflow, for `mlflow.pyfunc.load_model`."""
    registration: Registration | None = None
    metrics: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    checks: tuple[Check, ...] = ()
    changed_rows: tuple[int, ...] = ()
    """The gate's rows whose outputs changed most, worst first."""
    changed_places: tuple[str, ...] = ()
    """The same rows by file and line."""
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    steps: tuple[StepUse, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def verdict(self) -> str:
        """The status, which is never a plain `passed` if a check has a caveat."""
        caveats = [check.caveat for check in self.checks if check.caveat and self.passed]
        return f"{self.status}, but {'; '.join(caveats)}" if caveats else self.status

    def step(self, name: str) -> StepUse:
        return {use.name: use for use in self.steps}[name]


class Result(Outcome):
    """A job's result. Its own fields are those of the first outcome that did not pass, or else of the first."""

    outcomes: tuple[Outcome, ...]
    """One for each model and target, in the job's order."""

    @classmethod
    def of(cls, outcomes: list[Outcome]) -> Self:
        leading = min(outcomes, key=lambda outcome: (outcome.status != "error", outcome.passed))
        return cls(**dict(leading), outcomes=tuple(outcomes))

    def to_json(self) -> str:
        """Leaves out `error` after a pass, and `outcomes` when the one outcome would be said twice."""
        unneeded = {"error": self.error is None, "outcomes": len(self.outcomes) == 1}
        return self.model_dump_json(exclude={name for name, is_unneeded in unneeded.items() if is_unneeded})
