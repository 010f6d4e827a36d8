"""Users' samples, read into rows that a model can run."""
