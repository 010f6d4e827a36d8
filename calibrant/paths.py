"""What is at a path. `Path`'s own tests answer "nothing" where they may not look; these raise the `OSError`."""

import stat
from pathlib import Path


def exists(path: Path) -> bool:
    return bool(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except FileNotFoundError, NotADirectoryError, ValueError:
        return 0
