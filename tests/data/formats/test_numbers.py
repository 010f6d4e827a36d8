import json
from decimal import Decimal

import pyarrow as pa
import pytest
from support.datasets import open_dataset, rows_of, signature

from calibrant.errors import InputError

LARGE = 2**53 + 1


@pytest.fixture
def read(store, tmp_path):
    def read(content, dtype="float64", name="a.csv", width=2, **options):
        (tmp_path / name).write_text(content)
        rows = rows_of(open_dataset(store, signature({"x": (dtype, ("batch", width))}), tmp_path / name, **options))
        return [rows[row] for row in sorted(rows)]

    return read


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("1.677;1", "1.327,79;1", [1677, 1327.79]),
        ("1.677;1", "2;0,5", [1677, 2]),
        ("1.677;1", "1.234.567;1", [1677, 1234567]),
        ("1.677;1", "2;1", [1.677, 2]),
        ("1.677;0,5", "0.25;1", [1.677, 0.25]),
        ("2,615;1", "1,923.5;1", [2615, 1923.5]),
        ("2,615;1", "1 923,5;1", [2.615, 1923.5]),
        ("1'234.5;1", "1,5E-03;1", [1234.5, 0.0015]),
    ],
)
def test_the_file_shows_its_decimal_mark_however_late(read, first, last, expected):
    rows = read("\n".join(["a;b", first, *["3;4"] * 100, last]))
    assert [rows[0][0], rows[-1][0]] == expected


def test_lines_of_one_number_show_their_mark_too(read):
    assert read("1.677\n1.327,79\n", name="a.txt", width=1) == [[1677], [1327.79]]


def test_mixed_marks_are_asked_about(read):
    content = "a;b\n1.677;1\n0.5;1\n0,5;1\n"
    with pytest.raises(InputError, match=r"line 2, column 'a': '1\.677' could be a fraction or thousands.*decimal="):
        read(content)
    assert [read(content, decimal=mark)[0][0] for mark in ("point", "comma")] == [1.677, 1677]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"a,b\n{LARGE},2.0\n"),
        ("a.csv", f"x\n{LARGE} 2\n"),
        ("a.txt", f"{LARGE} 2\n"),
        ("a.jsonl", json.dumps({"a": LARGE, "b": 2.0})),
    ],
)
def test_integers_never_pass_through_floats(read, name, content):
    assert read(content, "int64", name) == [[LARGE, 2]]


def test_whole_decimals_stay_exact(store):
    table = pa.table({"a": [Decimal(LARGE)], "b": [Decimal("2.00")]})
    assert rows_of(open_dataset(store, signature({"x": ("int64", ("batch", 2))}), table)) == {0: [LARGE, 2]}
