"""Target tables and example jobs."""
