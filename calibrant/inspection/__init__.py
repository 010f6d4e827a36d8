"""What `inspect`, `diff` and `export` find out about models, runs and artifacts."""
