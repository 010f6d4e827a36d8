"""Copies of a model that repeat a run: with the same random numbers, and with the same durations."""
