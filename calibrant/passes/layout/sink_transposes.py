"""Removes Transposes by keeping the tensors between them in the other order of axes.

    Conv -> Transpose -> Add -> Relu -> Loop(Transpose -> Conv -> Transpose) -> Transpose -> Conv   =>   no Transpose

Element-wise operators and agnostic ports tie values into regions that share one order. A region changes its order
when that cancels more Transposes at its border than it adds there. One inside a loop counts for several.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from calibrant.graph.agnostic import AgnosticPort, marked_ports
from calibrant.graph.constants import constant_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor, drop_if_unread
from calibrant.graph.operators import permutation_of
from calibrant.graph.partition import partition
from calibrant.graph.scopes import bodies, is_op, operand, producer_of, scopes, walk
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.passes.layout.permuted_ops import Order, absorbs, inverse, layout_inputs, rank_of, respell
from calibrant.store.objects import Store

MOST_ROUNDS = 8
MOST_ORDERS = 3
ITERATIONS = 8
# A place where a value is read: an input of a node, or an output of a graph.
Slot = tuple[ir.Node | ir.Graph, int]


@dataclass
class _Region:
    values: list[ir.Value]
    nodes: list[ir.Node] = field(default_factory=list)
    narrow: list[tuple[ir.Node, int]] = field(default_factory=list)
    """Operands that are constant or of lower rank. They tie nothing together, and are converted for each reader."""
    stacks: list[tuple[ir.Node, AgnosticPort]] = field(default_factory=list)


def sink_transposes(model: ir.Model, store: Store) -> None:
    if not any(is_op(node, "Transpose") for node in walk(model.graph)):
        return
    editor = Editor(model)
    _cancel(editor)
    for _ in range(MOST_ROUNDS):
        if not _Sinker(editor, store).run():
            return
        _cancel(editor)
        infer_shapes(model)


def _cancel(editor: Editor) -> None:
    """Joins Transposes that follow each other, and drops those that repeat another or do nothing."""
    first: dict[tuple[ir.Graph | None, ir.Value, Order], ir.Value] = {}
    released = []
    for node in walk(editor.model.graph):
        if (order := _order_of(node)) is None:
            continue
        earlier = producer_of(node.inputs[0], "Transpose")
        if earlier is not None and (before := _order_of(earlier)) is not None:
            order = tuple(before[axis] for axis in order)
            node.attributes.add(ir.AttrInt64s("perm", order))
            node.replace_input_with(0, earlier.inputs[0])
            released.append(earlier.outputs[0])
        source, result = operand(node), node.outputs[0]
        twin = first.get((source.graph, source, order)) or first.setdefault((node.graph, source, order), result)
        if order == tuple(sorted(order)):
            editor.replace(result, source)
        elif twin is not result:
            editor.replace(result, twin)
        released.append(result)
    editor.release(*released)


def _order_of(node: ir.Node | None) -> Order | None:
    if node is None or not is_op(node, "Transpose"):
        return None
    return permutation_of(node, rank_of(node.inputs[0]) or 0) or None


class _Sinker:
    """One round. Regions that meet at a Transpose wait for the next, since both would count it as their gain."""

    def __init__(self, editor: Editor, store: Store) -> None:
        self.editor, self.store = editor, store
        self.runs: dict[ir.Graph | None, int] = {editor.model.graph: 1}
        self.returned: dict[ir.Value, list[Slot]] = defaultdict(list)
        self.inner_slots: set[Slot] = set()
        self.inner_values: set[ir.Value] = set()
        """The values that a region makes itself. The others enter it."""
        self.regions = self._find_regions()

    def run(self) -> bool:
        changes, claimed = [], set[ir.Node | None]()
        for region in self.regions:
            border = dict(self._border(region))
            orders = [order for order, _ in Counter(border.values()).most_common(MOST_ORDERS)]
            gains = {order: self._gain(region, order) for order in orders if claimed.isdisjoint(border)}
            if gains and gains[best := max(gains, key=gains.__getitem__)] > 0:
                claimed.update(border)
                changes.append((region, best))
        # An operand's own region may change too, and must then find this reader in place.
        for region, order in changes:
            for slot in region.narrow:
                self._convert_operand(*slot, order)
        for region, order in changes:
            self._reorder(region, order)
        for region, order in changes:
            for node, port in region.stacks:
                self._convert_stack(node, port, order)
        return bool(changes)

    def _find_regions(self) -> list[_Region]:
        ties: list[list[ir.Value]] = []
        nodes, narrow, stacks = [], [], []
        for node in walk(self.editor.model.graph):
            for body in bodies(node):
                self.runs[body] = self.runs[node.graph] * (1 if is_op(node, "If") else ITERATIONS)
            if indices := layout_inputs(node):
                rank = rank_of(node.outputs[0])
                wide = [i for i in indices if rank_of(node.inputs[i]) == rank and tensor_of(node.inputs[i]) is None]
                ties.append([*node.outputs, *(operand(node, index) for index in wide)])
                self.inner_values.update(node.outputs)
                self.inner_slots.update((node, index) for index in wide)
                nodes.append(node)
                narrow += [(node, index) for index in indices if index not in wide]
            for port in marked_ports(node) if bodies(node) else ():
                inner = port._replace(input=None, output=None) if port.stacked else port
                if self._tie(node, inner, ties) and port.stacked:
                    stacks.append((inner.values(node)[0], node, port))
        for graph in scopes(self.editor.model.graph):
            for index, value in enumerate(graph.outputs):
                self.returned[value].append((graph, index))
        regions = [_Region(values) for values in partition((), ties)]
        region_of = {value: region for region in regions for value in region.values}
        for node in nodes:
            region_of[node.outputs[0]].nodes.append(node)
        for node, index in narrow:
            region_of[node.outputs[0]].narrow.append((node, index))
        for value, node, port in stacks:
            region_of[value].stacks.append((node, port))
        return regions

    def _tie(self, node: ir.Node, port: AgnosticPort, ties: list[list[ir.Value]]) -> bool:
        values = port.values(node)
        ranks = set(map(rank_of, values))
        stack_axes = (node.attributes.get_ints(name, ()) for name in ("scan_input_axes", "scan_output_axes"))
        if len(ranks) != 1 or (ranks.pop() or 0) < 2 or (port.stacked and any(map(any, stack_axes))):
            return False
        ties.append(values)
        self.inner_values.update(port._replace(input=None, body_output=None).values(node))
        if port.input is not None:
            self.inner_slots.add((node, port.input))
        if port.body_output is not None:
            self.inner_slots.update((body, port.body_output) for body in bodies(node))
        return True

    def _border(self, region: _Region) -> Iterator[tuple[ir.Node | None, Order]]:
        """The Transposes into and out of the region, each with the order that would cancel it."""
        for value in region.values:
            if (order := _order_of(value.producer())) is not None:
                yield value.producer(), order
            for reader in value.consumers():
                if (order := _order_of(reader)) is not None:
                    yield reader, inverse(order)

    def _slots(self, value: ir.Value) -> tuple[list[Slot], list[Slot]]:
        """Where the value is read by its region, and where else."""
        slots: list[Slot] = [*value.uses(), *self.returned[value]]
        return [s for s in slots if s in self.inner_slots], [s for s in slots if s not in self.inner_slots]

    def _gain(self, region: _Region, order: Order) -> int:
        gain, back, members = 0, inverse(order), set(region.values)
        for value in region.values:
            runs, readers = self.runs[value.graph], [reader for reader, _ in self._slots(value)[1]]
            turning = {r: turn for r in readers if isinstance(r, ir.Node) and (turn := _order_of(r)) is not None}
            # A Transpose from the region into itself stays, whatever the order.
            gain += sum(
                self.runs[r.graph] for r, turn in turning.items() if turn == back and r.outputs[0] not in members
            )
            if value in self.inner_values:
                gain -= runs * any(r not in turning and not _absorbs(r, order) for r in readers)
            elif (maker := value.producer()) is not None and (entering := _order_of(maker)) is not None:
                gain += runs * ((not readers) - (entering != order or maker.inputs[0] in members))
            elif tensor_of(value) is None:
                gain -= runs
        converted = [node for node, index in region.narrow if tensor_of(node.inputs[index]) is None]
        return gain - sum(self.runs[node.graph] for node in (*converted, *(node for node, _ in region.stacks)))

    def _reorder(self, region: _Region, order: Order) -> None:
        for value in region.values:
            inner, outer = self._slots(value)
            if value in self.inner_values:
                absorbing = [reader for reader, _ in outer if isinstance(reader, ir.Node) and absorbs(reader, order)]
                self._restore(value, order, [slot for slot in outer if slot[0] not in absorbing])
                for reader in absorbing:
                    respell(self.editor, reader, order)
            else:
                self._redirect(inner, self._transposed(value, inverse(order)))
                drop_if_unread(value)
        for node in region.nodes:
            respell(self.editor, node, order)

    def _restore(self, value: ir.Value, order: Order, slots: list[Slot]) -> None:
        """The value is now made in another order. Its name, and these slots, stay with the original one."""
        name, shape = value.name, value.shape
        value.name, value.shape = self.editor.namer.fresh(f"{name}_transposed"), _permuted(shape, inverse(order))
        if slots:
            restored = self._transposed(value, order)
            restored.name = name
            self._redirect(slots, restored)

    def _convert_operand(self, node: ir.Node, index: int, order: Order) -> None:
        value = operand(node, index)
        if (missing := len(order) - (rank_of(value) or 0)) and not _is_numbers(value):
            value = self.editor.before(node, f"{value.name}_wide")("Unsqueeze", value, range(missing))
        self.editor.rewire(node, index, self._transposed(value, inverse(order)))

    def _convert_stack(self, node: ir.Node, port: AgnosticPort, order: Order) -> None:
        stacked = (0, *(axis + 1 for axis in order))
        if port.input is not None:
            self.editor.rewire(node, port.input, self._transposed(operand(node, port.input), inverse(stacked)))
        elif port.output is not None and (stack := node.outputs[port.output]).name and node.graph is not None:
            returns = [(node.graph, index) for index, value in enumerate(node.graph.outputs) if value is stack]
            self._restore(stack, stacked, [*stack.uses(), *returns])

    def _transposed(self, value: ir.Value, order: Order) -> ir.Value:
        """The value transposed, right where it is defined."""
        stem = f"{value.name}_transposed"
        if _is_numbers(value):
            array = np.array(constant_of(value), ndmin=len(order), copy=None).transpose(order)
            return self.editor.constant(stored_constant(self.store, np.ascontiguousarray(array)), stem, value.graph)
        result = self.editor.after(value, stem)("Transpose", value, perm=order)
        result.type, result.shape = value.type, _permuted(value.shape, order)
        return result

    def _redirect(self, slots: list[Slot], value: ir.Value) -> None:
        for reader, index in slots:
            if isinstance(reader, ir.Node):
                reader.replace_input_with(index, value)
            else:
                reader.outputs[index] = value


def _is_numbers(value: ir.Value) -> bool:
    return tensor_of(value) is not None and value.dtype != ir.DataType.STRING


def _absorbs(reader: ir.Node | ir.Graph, order: Order) -> bool:
    return isinstance(reader, ir.Node) and absorbs(reader, order)


def _permuted(shape: ir.Shape | None, order: Order) -> ir.Shape | None:
    return None if shape is None else ir.Shape([shape[axis] for axis in order])
