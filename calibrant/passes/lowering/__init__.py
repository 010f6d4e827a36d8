"""Passes that bring weights out of operators that the plan does not read."""
