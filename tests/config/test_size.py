import pytest

from calibrant.config.loading import load_job
from calibrant.config.size import bytes_allowed
from calibrant.errors import InputError

JOB = {"model": "model.onnx", "data": "rows.npz"}


@pytest.mark.parametrize(
    ("given", "allowed"),
    [("90MB", 90_000_000), ("1.5 GiB", 3 << 29), ("2e3", 2000), (1234, 1234), (0.2, 200), ("25%", 250), ("1", 1000)],
)
def test_a_size_is_bytes_or_a_share_of_the_source(given, allowed):
    assert bytes_allowed(load_job(None, JOB | {"max_size": given}).max_size, 1000) == allowed


@pytest.mark.parametrize(
    "given", ["small", "90 cats", "90MB or so", "-3MB", "0", "1.5", "120%", "nan", "inf", "1B", True]
)
def test_what_is_no_size_is_refused(given):
    with pytest.raises(InputError, match="max_size"):
        load_job(None, JOB | {"max_size": given})


def test_a_size_and_a_precision_exclude_each_other():
    with pytest.raises(InputError, match="leave `precision` out"):
        load_job(None, JOB | {"max_size": "9MB", "precision": "static"})
