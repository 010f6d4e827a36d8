"""What is at a path. `Path`'s own tests and globs answer "nothing" where they may not look; these raise."""

import stat
from pathlib import Path


def exists(path: Path) -> bool:
    return bool(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def entries(folder: Path, suffix: str = "") -> list[Path]:
    """A folder that does not exist is empty."""
    return sorted(path for path in folder.iterdir() if path.name.endswith(suffix)) if exists(folder) else []


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except FileNotFoundError, NotADirectoryError, ValueError:
        return 0
