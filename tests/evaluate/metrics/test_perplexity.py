import numpy as np
import pytest
from scipy.special import log_softmax
from support.gate import Trial, normal
from support.metrics import IDS, MASK, SENTENCES, TOKENS


def test_perplexity_is_of_the_next_real_token_and_lower_is_better(store):
    table = normal(30, 30)
    trial = Trial(store, TOKENS, SENTENCES, {"w": table}, metric="perplexity")
    result = trial.accuracy(w=3 * table).metric
    picked = np.take_along_axis(log_softmax(table[IDS], 2)[:, :-1], IDS[:, 1:, None], 2)[..., 0]
    assert result.base == pytest.approx(np.exp(-picked[MASK[:, 1:]].mean()), rel=1e-5)
    assert result.other > result.base
    assert result.loses_more_than(0.01)
