"""The user's own functions, named as `module:function`."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from calibrant.errors import InputError
from calibrant.store.store import file_digest

_SPEC = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")


def names_function(spec: str) -> bool:
    return _SPEC.fullmatch(spec) is not None and not Path(spec).exists()


def load_function(spec: str) -> Callable[..., Any]:
    """Imports it from the installed packages or the current folder."""
    module, _, name = spec.partition(":")
    # Last, so that a user's `flows/` or `tokenizers.py` hides no library.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        function = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(
            f"{spec} cannot be imported ({type(error).__name__}: {error}). "
            "Name it as module:function, with the module installed or in the current folder."
        ) from error
    if not callable(function):
        raise InputError(f"{spec} is not a function.")
    return function  # type: ignore[no-any-return]


def source_digest(spec: str) -> str:
    """A hash of the module that defines the function. Empty where it has no file, as in a notebook."""
    module = inspect.getmodule(load_function(spec))
    file = getattr(module, "__file__", None)
    return file_digest(Path(file)) if file else ""
