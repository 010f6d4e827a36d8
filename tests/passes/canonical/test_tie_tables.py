import numpy as np
import pytest
from support.engine import normal
from support.graphs import model_of, rewritten

BODY = "e = Gather(table, x)  y = MatMul(e, head)"
BRANCHES = """y = If<then_branch = a () => (float[n, 40] p) { e = Gather(table, x)  p = MatMul(e, head) },
    else_branch = b () => (float[n, 40] q) { f = Gather(table, x)  g = Neg(f)  q = MatMul(g, head) }>(flag)"""


@pytest.mark.parametrize("body", [BODY, BRANCHES])
@pytest.mark.parametrize(("change", "copies"), [(0, 1), (1e-3, 2)])
def test_only_an_exact_transposed_copy_is_dropped(store, body, change, copies):
    table = normal(40, 8)
    head = table.T.copy()
    head[-1, -1] += np.float32(change)
    model = model_of(f"g (int64[n] x, bool flag) => (float[n, 40] y) {{ {body} }}", table=table, head=head)
    assert len(rewritten(store, model, "tie-tables").graph.initializers) == copies
