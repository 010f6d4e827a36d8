import numpy as np
import pytest
from support.gate import Trial, normal

from calibrant.errors import InputError

LABELS = np.arange(24) % 4


def head(op, name="y", shape="N,4", kind="float"):
    return f"g (float[N,4] x) => ({kind}[{shape}] {name}) {{ {name} = {op}(x) }}"


@pytest.mark.parametrize(
    ("text", "labelled", "kind"),
    [
        (head("Neg"), False, "values"),
        (head("Neg"), True, "logits"),
        (head("Neg", "pred_logits"), False, "logits"),
        (head("Softmax"), False, "probabilities"),
        (head("LogSoftmax"), False, "logits"),
        (head("Sigmoid"), True, "values"),
        (head("Sigmoid", "logits"), False, "values"),
        (head("Tanh"), True, "values"),
        (head("ArgMax<axis=1>", shape="N,1", kind="int64"), True, "exact"),
        ("g (float[N,4] x) => (float[N,1] logits) { logits = ReduceSum(x, one) }", False, "values"),
        ("g (float[N,4] x) => (float[N] logits) { logits = ReduceSum<keepdims=0>(x, one) }", False, "values"),
    ],
)
def test_kind_of_an_output(store, text, labelled, kind):
    columns = {"x": 3 * normal(24, 4)} | ({"label": LABELS} if labelled else {})
    assert Trial(store, text, columns, {"one": np.array([1])}).layout.kind == kind


def test_a_softmax_is_seen_through_a_transpose_and_its_axis_is_found(store):
    text = "g (float[N,3,5] x) => (float[N,5,3] y) { p = Softmax(x) y = Transpose<perm=[0,2,1]>(p) }"
    layout = Trial(store, text, {"x": normal(16, 3, 5)}).layout
    assert (layout.kind, layout.class_axis) == ("probabilities", 1)


@pytest.mark.parametrize(
    ("shape", "kind", "axis"),
    [((3, 8, 8), "logits", 1), ((12, 4, 4), "logits", 1), ((8, 8, 3), "logits", -1), ((1, 8, 6), "values", -1)],
)
def test_class_axis_of_scores_per_pixel(store, shape, kind, axis):
    dims = ",".join(map(str, shape))
    text = f"g (float[N,{dims}] x) => (float[N,{dims}] logits) {{ logits = Neg(x) }}"
    layout = Trial(store, text, {"x": normal(16, *shape)}).layout
    assert (layout.kind, layout.class_axis) == (kind, axis)


def test_labels_go_to_the_logits_and_not_to_the_embedding(store):
    text = "g (float[N,4] x) => (float[N,4] embedding, float[N,4] logits) { embedding = Neg(x) logits = Abs(x) }"
    stored = Trial(store, text, {"x": 3 * normal(24, 4), "label": LABELS}).stored
    assert [layout.kind for layout in stored.layouts] == ["values", "logits"]
    assert (stored.metric.name, stored.metric.output) == ("accuracy", "logits")


def test_settings_override_the_kind(store):
    columns = {"x": normal(16, 4)}
    assert Trial(store, head("Neg", "logits"), columns, outputs={"kinds": {"logits": "values"}}).layout.kind == "values"
    assert Trial(store, head("Neg"), columns, outputs={"kinds": {"y": "scores"}}).layout.kind == "logits"


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (head("Neg"), {"outputs": {"kinds": {"z": "values"}}}, "outputs are y"),
        (head("Neg"), {"outputs": {"kinds": {"y": "ignore"}}}, "Every output"),
        (head("ReduceSum", shape="1,1"), {"outputs": {"kinds": {"y": "scores"}}}, "two or more classes"),
        (head("Neg"), {"metric": "accuracy"}, "needs labels"),
        (head("Neg"), {"metric": "perplexity"}, "cannot be computed"),
        (head("Sqrt"), {}, "NaN on every row"),
    ],
)
def test_refusals(store, text, settings, message):
    with pytest.raises(InputError, match=message):
        Trial(store, text, {"x": -np.abs(normal(16, 4))}, **settings)


def test_a_label_beyond_the_classes_is_refused(store):
    text = "g (float[N,4] x) => (float[N,4] embedding, float[N,4] logits) { embedding = Neg(x) logits = Abs(x) }"
    with pytest.raises(InputError, match="label 4, but output 'logits' has only 4 classes"):
        Trial(store, text, {"x": normal(24, 4), "label": LABELS + 1})


def test_rows_that_the_source_cannot_run_are_bad_input(store):
    text = "g (int64[N,2] ids) => (float[N,2,3] y) { y = Gather(table, ids) }"
    with pytest.raises(InputError, match="fails on rows"):
        Trial(store, text, {"ids": np.arange(32).reshape(16, 2)}, {"table": normal(20, 3)})
