"""One way to run a model, whichever runtime does it. A new runtime is a module and an entry in `RUNTIMES`."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from calibrant.records import Ref
from calibrant.store.objects import Store

if TYPE_CHECKING:  # `calibrant plan` reads this module, and must not wait for NumPy.
    from calibrant.arrays import Array, Feeds

# Imported only when a target asks for one, as it may be an extra.
RUNTIMES = {
    "onnxruntime": "calibrant.runtime.ort",
    "openvino": "calibrant.runtime.openvino",
    "openvino-fp32": "calibrant.runtime.openvino_fp32",
}
Session = Callable[["Feeds"], list["Array"]]


class Kernel(NamedTuple):
    op: str
    names: tuple[str, ...]
    """Its own, and those of the nodes or results that it stands for: fusion renames nodes."""


class Runtime(Protocol):
    def open_model(self, path: Path, threads: int, *, spin: bool) -> Session:
        """For timing, `spin` leaves idle threads as a user's session has them."""

    def integer_kernels(self, store: Store, graph: Ref) -> list[Kernel]:
        """What it really multiplies in integers. A graph that looks quantized may still run in float."""


def load_runtime(name: str) -> Runtime:
    return cast(Runtime, import_module(RUNTIMES[name]))


def open_model(path: Path, runtime: str, threads: int = 0, *, spin: bool = False) -> Session:
    from calibrant.runtime.machine import thread_limit

    return load_runtime(runtime).open_model(path, threads or thread_limit(), spin=spin)
