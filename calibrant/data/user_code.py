"""The user's own functions, named as `module:function` or `path/file.py:function`."""

import importlib
import inspect
import re
import sys
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from calibrant.config.addresses import refuse_address
from calibrant.errors import InputError
from calibrant.store.objects import file_digest

_SPEC = re.compile(r"(?:[^\W\d][\w.]*|.+\.py):[^\W\d]\w*")


def names_function(spec: str) -> bool:
    return _SPEC.fullmatch(spec) is not None and not Path(spec).exists()


def load_function(spec: str, package: str | None = None) -> Callable[..., Any]:
    """Imports it from its file, the installed packages or the current folder. A file may be of a `package`."""
    refuse_address(spec, "a function")
    module, _, name = spec.rpartition(":")
    file = Path(module).absolute() if module.endswith(".py") else None
    # Last, so that a user's `flows/` or `tokenizers.py` hides no library.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path and not package:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        function = getattr(
            _run_file(file, file_digest(file), package) if file else importlib.import_module(module), name
        )
    except Exception as error:
        raise InputError(
            f"{spec} cannot be imported ({type(error).__name__}: {error}). "
            "Name it as path/file.py:function, or as module:function with the module installed or in this folder."
        ) from error
    if not callable(function):
        raise InputError(f"{spec} is not a function.")
    return function  # type: ignore[no-any-return]


def current_function(spec: str) -> tuple[Callable[..., Any], str]:
    """The function as its file now has it, and a digest that changes whenever its code does."""
    function, (named, _, name) = load_function(spec), spec.rpartition(":")
    module = inspect.getmodule(function)
    if module is None or module.__name__ == "__main__" or not getattr(module, "__file__", None):
        # A notebook's function reads whatever the notebook holds by now, so no earlier result stands for it.
        return function, uuid.uuid4().hex
    path = Path(str(module.__file__))
    # Python keeps a module as it was imported. One whose file may have changed since is run again, as a copy.
    is_stale = path.suffix == ".py" and path.stat().st_ctime > psutil.Process().create_time()
    if is_stale and not named.endswith(".py"):
        name = name if module.__name__ == named else getattr(function, "__name__", name)
        function = load_function(f"{path}:{name}", module.__package__)
    return function, file_digest(path)


@cache
def _run_file(path: Path, digest: str, package: str | None) -> ModuleType:
    """Under a name of its own, so that it cannot be taken for a library, nor for the file before an edit."""
    module = ModuleType(f"_calibrant_user_{digest[:16]}")
    sys.modules[module.__name__] = module
    module.__file__, module.__package__ = str(path), package
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
