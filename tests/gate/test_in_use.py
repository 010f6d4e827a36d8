"""Models that pass on the gate's own batches, and would fail their user."""

import numpy as np
import pytest
from support.gate import Trial, normal, put_text

from calibrant.gate.in_use import InUse, in_use_check, try_in_use

MODEL = """g (float[b, t, 4] x, int64[b, t] attention_mask) => (float[b, t, 4] y)
    <int64[1] two = {{2}}, int64[3] one_row = {{1, -1, 4}}, int64[3] six = {{-1, 6, 4}}, float one = {{1}}> {{
    h = Add (x, one)  mask = Cast <to = 1> (attention_mask)  real = Unsqueeze (mask, two)  {} }}"""
SOURCE = "y = Identity (h)"
PADDED = {"x": normal(32, 9, 4), "attention_mask": np.arange(9) < np.arange(32)[:, None] % 4 + 3}
WHOLE = {"x": normal(32, 6, 4), "attention_mask": np.ones((32, 6))}
SCALED_BY_PADDING = "share = ReduceMean (real)  y = Mul (h, share)"


def check(store, columns, body, source=MODEL, **options):
    trial = Trial(store, source.format(SOURCE), columns)
    emitted = put_text(store, source.format(body))
    tried = try_in_use(store, emitted=emitted, reference=trial.reference, runtime="onnxruntime", **options)
    return in_use_check(InUse.get(store, tried), (), trial.options)


def test_a_faithful_model_passes_in_every_form(store):
    passed = check(store, PADDED, SOURCE)
    assert passed.passed
    assert passed.message.endswith("one at a time, as given, at padded positions, in another batch, at another length")


@pytest.mark.parametrize(
    ("columns", "body", "message"),
    [
        (PADDED, SCALED_BY_PADDING, "rows as given: y: SQNR"),
        (PADDED, "y = Mul (h, real)", "rows at padded positions: y: SQNR"),
        (WHOLE, "y = Reshape (h, one_row)", "rows in another batch: y: its shape"),
        (WHOLE, "y = Reshape (h, six)", "at another length: the model fails on x [1, 3, 4], attention_mask [1, 3]"),
    ],
)
def test_a_fault_that_shows_in_one_form_fails(store, columns, body, message):
    failed = check(store, columns, body)
    assert failed.is_failure
    assert message in failed.message


def test_an_error_that_only_single_rows_have_is_not_excused_as_hard_rows(store):
    # 10.5 dB, which is nine times the noise allowed.
    louder = "gain = Constant <value_float = 1.3> ()  y = Mul (h, gain)"
    louder_alone = """rows = Shape <end = 1> (h)  alone = Less (rows, two)  gain = Constant <value_float = 1.3> ()
        by = Where (alone, gain, one)  y = Mul (h, by)"""
    assert check(store, WHOLE, louder).passed
    assert check(store, WHOLE, louder_alone).message.startswith("rows one at a time: y: SQNR 10.5 dB")


def test_outputs_at_padding_may_be_declared_unread(store):
    assert check(store, PADDED, "y = Mul (h, real)", padded_outputs=False).passed


def test_a_batch_is_tried_though_the_output_is_declared_for_one_row(store):
    stale = MODEL.replace("(float[b, t, 4] y)", "(float[1, t, 4] y)")
    assert "in another batch" in check(store, WHOLE, SOURCE, stale).message
    assert check(store, WHOLE, "y = Reshape (h, one_row)", stale).is_failure


def test_a_scalar_input_stays_one_at_another_length(store):
    scaled = MODEL.replace("attention_mask) =>", "attention_mask, float gain) =>")
    failed = check(store, WHOLE | {"gain": np.float32(2)}, "y = Reshape (h, six)", scaled)
    assert "at another length: the model fails" in failed.message
