import numpy as np
import pytest

from calibrant.evaluate.metrics.intervals import hit_interval


@pytest.mark.parametrize(("lost", "gained", "is_chance"), [(5, 0, True), (6, 0, False), (12, 8, True), (30, 8, False)])
def test_the_paired_test_agrees_with_the_exact_sign_test(lost, gained, is_chance):
    base = np.arange(300) >= gained
    other = np.arange(300) < 300 - lost
    assert (hit_interval(base, other, 0.95)[0] <= 0) == is_chance
