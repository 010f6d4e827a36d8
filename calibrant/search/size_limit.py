"""The `size-limit` step: `max_size` in bytes, refused before calibration if no plan can reach it."""

import math
from collections import Counter

import onnx_ir as ir

from calibrant.config.size import MaxSize, bytes_allowed
from calibrant.errors import InputError
from calibrant.graph.scopes import values_by_name
from calibrant.modelio.export import model_bytes
from calibrant.modelio.stored_folder import StoredFolder
from calibrant.quant.spec.blocks import block_bytes, has_blocks
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.precision import BLOCKS4, BLOCKS8
from calibrant.records import Ref
from calibrant.store.documents import Document
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store
from calibrant.targets.table import Target

# The most that a layer's new nodes take, and its factors, shifts and biases for each channel.
NODE_BYTES, CHANNEL_BYTES = 1200, 8


class SizeLimit(Document):
    most_bytes: int
    copies: dict[str, int]
    """By weight, how many of the written files hold it."""


def limit_size(store: Store, *, source: Ref, graph: Ref, plan: Ref, target: Target, max_size: MaxSize) -> Ref:
    planned, most = Plan.get(store, plan), bytes_allowed(max_size, model_bytes(store, source))
    copies = _copies(get_graph(store, graph), planned)
    in_float = {layer.weight for layer in planned.layers if layer.excluded}
    least, unknown = model_bytes(store, graph), 0
    for weight, users in planned.users().items():
        least += copies[weight] * (
            _least_bytes(users[0], target) - 4 * math.prod(users[0].shape) * (weight not in in_float)
        )
        unknown += copies[weight] * len(users) * (NODE_BYTES + CHANNEL_BYTES * sum(users[0].shape[:2]))
    # Quantizing also removes a few nodes.
    if most < least - unknown:
        raise out_of_reach(most, least + unknown, "about ")
    return SizeLimit(most_bytes=most, copies=copies).put(store)


def out_of_reach(most: int, least: int, about: str = "") -> InputError:
    return InputError(
        f"The model cannot be made to fit in {most:,} bytes: with each weight in its fewest bits it takes "
        f"{about}{least:,} ({least / 1e6:.3g} MB). Raise --max-size."
    )


def _least_bytes(owner: Layer, target: Target) -> int:
    if BLOCKS8 in target.precisions and has_blocks(owner):
        return block_bytes(owner, BLOCKS4)
    return math.prod(owner.shape) + 4 * owner.shape[owner.axis]


def _copies(model: ir.Model, plan: Plan) -> dict[str, int]:
    """A weight is known by its file in the store. One that has none is too small to matter."""
    values, folder = values_by_name(model), StoredFolder.of(model)
    files = {name: _file(values[name]) for name in plan.users()}
    written = folder.graphs(model).values() if folder else [model]
    counts = Counter(file for each in written for file in set(map(_file, values_by_name(each).values())) if file)
    return {name: counts[file] if file else 1 for name, file in files.items()}


def _file(value: ir.Value) -> str:
    return str(value.const_value.location) if isinstance(value.const_value, ir.ExternalTensor) else ""
