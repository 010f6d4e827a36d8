from itertools import combinations

import onnx_ir as ir
import pyarrow.parquet as pq
from support.graphs import after_passes, ernie, load, model_of, rewritten

from calibrant.graph.memory.buffers import MemoryPlan, plan_memory
from calibrant.graph.scopes import values_by_name
from calibrant.passes.runner import run_pass
from calibrant.store.graphs import get_graph, put_graph

ROW = 4 * 100
BRANCHES = """g (float[n, 1] x) => (float[n, 1] y) {
    a = MatMul(x, u)  b = MatMul(x, v)  c = MatMul(x, w)
    p = ReduceMax<axes = [1]>(a)  q = ReduceMax<axes = [1]>(b)  r = ReduceMax<axes = [1]>(c)  y = Sum(p, q, r) }"""


def planned(store, graph, **shapes):
    plan = MemoryPlan.get(store, plan_memory(store, graph=graph, shapes=shapes))
    return plan, {row["value"]: row for row in pq.read_table(store.path(plan.table)).to_pylist()}


def test_a_chain_takes_turns_in_two_buffers_beside_its_input(store):
    text = "g (float[n, 100] x) => (float[n, 100] y) { a = Relu(x)  b = Neg(a)  c = Exp(b)  y = Abs(c) }"
    plan, rows = planned(store, load(store, model_of(text)), x=(2, 100))
    assert plan.peak_bytes == plan.buffer_bytes == 3 * 2 * ROW
    assert [rows[name]["buffer"] for name in "xabcy"] == [0, 1, 2, 1, 2]


def test_a_value_that_a_body_reads_lives_until_the_loop_ends(store):
    text = """g (float[1, 100] x, int64 trips) => (float[1, 100] y) { outer = Relu(x)
        y = Loop(trips, "", x) <body = l (int64 i, bool going, float[1, 100] carried) => (bool still, float[1, 100] d) {
            a = Add(carried, outer)  b = Neg(a)  c = Exp(b)  d = Abs(c)  still = Identity(going) }> }"""
    _, rows = planned(store, load(store, model_of(text)))
    assert rows["outer"]["last_step"] >= rows["d"]["first_step"]
    assert rows["outer"]["buffer"] not in {rows[name]["buffer"] for name in "abcd"}


def test_integer_activations_count_as_one_byte(store):
    text = """g (uint8[1, 100] x) => (uint8[1, 100] y) {
        a = DequantizeLinear(x, scale)  b = Add(a, a)  y = QuantizeLinear(b, scale) }"""
    assert planned(store, put_graph(store, ir.from_proto(model_of(text, scale=0.1))))[0].peak_bytes == 200


def test_packed_tokens_count_as_a_batch_without_padding(store):
    shapes = dict.fromkeys(("src_ids", "sent_ids", "pos_ids", "attention_mask"), (4, 12))
    plan, rows = planned(store, after_passes(store, load(store, ernie(3))), **shapes)
    assert plan.unsized == 0
    assert rows["up0_packed"]["bytes"] == 4 * 12 * 64 * 4
    for one, other in combinations(rows.values(), 2):
        is_view = (one["first_step"], one["last_step"]) == (other["first_step"], other["last_step"])
        is_apart = one["last_step"] < other["first_step"] or other["last_step"] < one["first_step"]
        assert one["buffer"] != other["buffer"] or is_view or is_apart


def test_the_node_order_lowers_the_peak_and_renames_nothing(store):
    source = model_of(BRANCHES, u=(1, 100), v=(1, 100), w=(1, 100))
    rewritten(store, source, "plan-memory")
    before = after_passes(store, load(store, source), until="plan-memory")
    after = run_pass(store, graph=before, name="plan-memory")
    assert planned(store, before, x=(1, 1))[0].peak_bytes >= 3 * ROW
    assert planned(store, after, x=(1, 1))[0].peak_bytes <= ROW + 16
    assert values_by_name(get_graph(store, after)).keys() == values_by_name(get_graph(store, before)).keys()
