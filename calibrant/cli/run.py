"""`calibrant run`."""


def run() -> None:
    """Being written."""
