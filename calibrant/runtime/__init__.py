"""The runtimes that execute and time graphs."""
