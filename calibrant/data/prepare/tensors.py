"""Numbers as the tensor that an input takes."""

import math
from functools import lru_cache

import numpy as np

from calibrant.arrays import Array
from calibrant.data.formats.table import CellError
from calibrant.graph.signature import DeclaredShape, Port, fits


def as_type(array: Array, port: Port) -> Array:
    """The array in the input's type, if no value is lost."""
    wanted = np.dtype(port.dtype)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        # An additive attention mask is 0 and minus infinity.
        bad = ~np.isfinite(array) & ~(np.isneginf(array) & ("mask" in port.name.casefold()))
        bad &= ~(np.isnan(array) & port.imputed)
        if bad.any():
            raise CellError(f"it holds {'NaN' if np.isnan(array[bad][0]) else 'an infinity'}{_position(bad)}")
    if array.dtype == wanted:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(wanted)
    lost = converted != array if wanted.kind in "biu" else np.isfinite(converted) != np.isfinite(array)
    if lost.any():
        raise CellError(f"{array[lost][0]}{_position(lost)} does not fit {port.dtype}")
    return converted


def as_feed(array: Array, declared: DeclaredShape | None) -> Array:
    """The array in a shape that fits."""
    shape = feed_shape(array.shape, declared)
    if shape is None:
        moved = (array.shape[-1], *array.shape[-3:-1]) if array.ndim >= 3 else None
        hint = ", with the channels last" if moved and len(declared or ()) == 4 and feed_shape(moved, declared) else ""
        raise CellError(f"its shape is {list(array.shape)}{hint}")
    return array.reshape(shape)


@lru_cache(maxsize=4096)
def feed_shape(shape: tuple[int, ...], declared: DeclaredShape | None) -> tuple[int, ...] | None:
    """A row may be a whole feed, lack its batch axis, or be flattened where no size is in doubt."""
    if declared is None:
        return (1, *shape)
    candidates = [shape, *((*shape[:at], 1, *shape[at:]) for at in range(len(shape) + 1) if at < 2)]
    sizes = tuple(axis for axis in declared[1:] if isinstance(axis, int))
    if len(shape) <= 1 and math.prod(shape) == math.prod(sizes):
        candidates.append((1, *sizes)[: len(declared)])
    return next((candidate for candidate in candidates if fits(candidate, declared)), None)


def _position(flags: Array) -> str:
    return f" at {[int(at) for at in np.unravel_index(flags.argmax(), flags.shape)]}" if flags.ndim else ""
