"""Our names for Prefect's states. A scheduled run's last one is all that comes back from another machine."""

from calibrant.errors import GateError, InputError

REUSED, UNCHANGED, GATE_FAILED = "Reused", "Unchanged", "GateFailed"
FAILURES = {InputError.exit_code: "BadInput", GateError.exit_code: GATE_FAILED}
