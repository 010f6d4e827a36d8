"""A model that was quantized elsewhere, made ready for the gate."""

from collections.abc import Sequence
from pathlib import Path

from calibrant.errors import InputError
from calibrant.graph.replay.session import replays_alike
from calibrant.graph.signature import Port, signature_of
from calibrant.modelio.load import load_model
from calibrant.records import Ref
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store


def load_candidate(store: Store, *, source: Ref, path: Path) -> Ref:
    """Stores the candidate as it is, if it can stand in for the source model."""
    candidate = load_model(store, path, float_only=False)
    wanted, found = (signature_of(get_graph(store, ref)) for ref in (source, candidate))
    inputs = {port.name: port for port in found.inputs}
    if len(inputs) != len(wanted.inputs) or not all(_takes(inputs.get(port.name), port) for port in wanted.inputs):
        raise _mismatch("inputs", wanted.inputs, found.inputs)
    if [port.name for port in found.outputs] != [port.name for port in wanted.outputs]:
        raise _mismatch("outputs", wanted.outputs, found.outputs)
    if not replays_alike(*(get_graph(store, ref) for ref in (source, candidate))):
        raise InputError(
            "The candidate does not draw random numbers or round durations where the model does, "
            "so the two cannot be given the same ones. Give the model that it was made from."
        )
    return candidate


def _takes(port: Port | None, wanted: Port) -> bool:
    """Whether it takes all that the source's input does."""
    if port is None or port.dtype != wanted.dtype:
        return False
    if port.shape is None or wanted.shape is None:
        return True
    sizes = zip(port.shape, wanted.shape, strict=False)
    return len(port.shape) == len(wanted.shape) and all(own == size for own, size in sizes if isinstance(own, int))


def _mismatch(side: str, wanted: Sequence[Port], found: Sequence[Port]) -> InputError:
    first, second = (
        ", ".join(f"{port.name} {port.dtype}{list(port.shape or ())}" for port in ports) for ports in (found, wanted)
    )
    return InputError(
        f"The candidate's {side} are {first}, but the model's are {second}. Give the model that it was made from."
    )
