"""The gate: fidelity, task metric, coverage and speed against the source model."""
