"""`calibrant plan`."""


def plan() -> None:
    """Being written."""
