"""The user's own functions, named as `module:function` or `path/file.py:function`."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from calibrant.errors import InputError
from calibrant.store.objects import file_digest

_SPEC = re.compile(r"(?:[^\W\d][\w.]*|.+\.py):[^\W\d]\w*")


def names_function(spec: str) -> bool:
    return _SPEC.fullmatch(spec) is not None and not Path(spec).exists()


def load_function(spec: str) -> Callable[..., Any]:
    """Imports it from its file, the installed packages or the current folder."""
    module, _, name = spec.rpartition(":")
    file = Path(module).absolute() if module.endswith(".py") else None
    # Last, so that a user's `flows/` or `tokenizers.py` hides no library.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        function = getattr(_run_file(file, file_digest(file)) if file else importlib.import_module(module), name)
    except Exception as error:
        raise InputError(
            f"{spec} cannot be imported ({type(error).__name__}: {error}). "
            "Name it as path/file.py:function, or as module:function with the module installed or in this folder."
        ) from error
    if not callable(function):
        raise InputError(f"{spec} is not a function.")
    return function  # type: ignore[no-any-return]


def source_digest(spec: str) -> str:
    """A hash of the module that defines the function. Empty where it has no file, as in a notebook."""
    module = inspect.getmodule(load_function(spec))
    file = getattr(module, "__file__", None)
    return file_digest(Path(file)) if file else ""


@cache
def _run_file(path: Path, digest: str) -> ModuleType:
    """Under a name of its own, so that it cannot be taken for a library, nor for the file before an edit."""
    module = ModuleType(f"_calibrant_user_{digest[:16]}")
    sys.modules[module.__name__] = module
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
