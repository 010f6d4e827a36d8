"""One HTML page that tells all about a run."""
