"""Schedules: `calibrant serve` and `calibrant trigger`."""
