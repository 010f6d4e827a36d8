"""One thin Prefect task per step, and what a job's tasks share."""
