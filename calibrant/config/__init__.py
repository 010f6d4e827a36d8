"""A job's settings: one frozen section per part of the workflow."""
