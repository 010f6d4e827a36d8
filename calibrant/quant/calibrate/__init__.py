"""Statistics of the float graph's variables."""
