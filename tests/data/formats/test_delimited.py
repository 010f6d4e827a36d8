import numpy as np
import pandas as pd
import pytest
from support.datasets import labels_of, open_dataset, rows_of, signature

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.discovery import open_files
from calibrant.errors import InputError

X = np.arange(12).reshape(3, 4) + 0.5
DENSE = signature({"x": ("float32", ("batch", 4))})


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_text(content)
        (table,) = open_files(str(tmp_path / name), ReadOptions(**options))
        rows = [[record.cells[name].strip() for name in table.columns] for record in table.read(table.columns)]
        return list(table.columns), rows

    return read


@pytest.mark.parametrize("names", [("text", "label"), ("ticket", "kind")])
@pytest.mark.parametrize("word", ["question", "text", "label"])
@pytest.mark.parametrize("row", [0, 1, 30])
@pytest.mark.parametrize("index", [True, False])
def test_a_class_with_a_columns_name_is_no_header(read, names, word, row, index):
    rows = [[f"ticket {n} about order {n * 7}", word if n == row else "complaint"] for n in range(100)]
    assert read("a.csv", pd.DataFrame(rows, columns=names).to_csv(index=index)) == (list(names), rows)


@pytest.mark.parametrize(
    "rows",
    [
        [["the film was very good indeed"], ["bad"], ["what a waste of time"]],
        [["Good, I think."], ["Bad, I think."]],
        [["good film", "pos"], ["bad film", "neg"], ["fine film", "pos"]],
        [["how so", "question"], ["bad film", "complaint"], ["why not", "question"]],
        [["good", "1"], ["bad", "0"]],
        [["0.5", ""], ["1", "2"], ["3", "4"]],
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(read, rows):
    assert read("a.csv", pd.DataFrame(rows).to_csv(index=False, header=False))[1] == rows


@pytest.mark.parametrize(
    "names", [["review"], ["Review Text"], ["0"], ["query", "passage"], ["0", "1"], ["text", "2020"]]
)
def test_names_above_sentences_are_a_header(read, names):
    rows = [[f"the film number {n} was good {at}" for at in range(len(names))] for n in range(3)]
    assert read("a.csv", pd.DataFrame(rows, columns=names).to_csv(index=False)) == (names, rows)


@pytest.mark.parametrize("content", ["red shoes\nblue hat\nsocks\n", "0,1\n5,6\n7,8\n"])
def test_a_first_row_that_could_be_either_is_asked_about(read, content):
    with pytest.raises(InputError, match=r"line 1 could be the header or the first row.*reading\.header=false"):
        read("a.csv", content)
    assert [len(read("a.csv", content, header=header)[1]) for header in (True, False)] == [2, 3]


def test_numbers_that_may_name_the_columns_are_asked_about(read):
    spectra = pd.DataFrame(np.random.default_rng(0).random((20, 6)), columns=range(400, 412, 2))
    with pytest.raises(InputError, match="could be the header"):
        read("a.csv", spectra.to_csv(index=False))
    spectra.iloc[0] = np.linspace(0.3, 0.6, 6)
    assert len(read("a.csv", spectra.to_csv(index=False, header=False))[1]) == 20


def test_numpy_may_save_a_csv_with_spaces(store, tmp_path):
    np.savetxt(path := tmp_path / "a.csv", X)
    assert sorted(rows_of(open_dataset(store, DENSE, path)).values()) == X.tolist()


@pytest.mark.parametrize(
    "title", ["Report\n", "Report,,,\n,,,\n", "By,Ann\nDate,2024\n\n", "# made, by, a, script\n", "Report, May,,\n"]
)
def test_titles_are_passed_over_and_counted(store, tmp_path, title):
    (path := tmp_path / "a.csv").write_text(title + pd.DataFrame(X, columns=list("abcd")).to_csv(index=False))
    dataset = open_dataset(store, DENSE, path)
    assert sorted(rows_of(dataset).values()) == X.tolist()
    assert "above the table in a.csv" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('text\tlabel\n"good, film"\t1\nbad\t0\n', ["text", "label"]),
        ('text,label\n"good, film",1\nbad,0\n', ["text", "label"]),
        ("\treview\tstars\n0\tgood, film\t1\n1\tbad\t0\n", ["review", "stars"]),
        ("good, film\t1\nbad\t0\n", ["column 1", "column 2"]),
    ],
)
def test_a_table_may_be_called_txt(read, content, columns):
    assert read("a.txt", content) == (columns, [["good, film", "1"], ["bad", "0"]])


@pytest.mark.parametrize(
    "content",
    ["\tIt began.\n\tIt ended.\n", "Well, yes\nWell, no\n", "# A title\nand\ta tab\nmore\nlines\n", "Hi\n12\nthere\n"],
)
def test_prose_stays_one_text_a_line(read, content):
    assert read("a.txt", content)[1] == [[line.strip()] for line in content.splitlines()]


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t"), *(("a.txt", mark) for mark in " \t,;")]
)
@pytest.mark.parametrize("remark", ["", "made by a script\n"])
def test_numpys_header_is_a_comment(store, tmp_path, name, delimiter, remark):
    path = tmp_path / name
    header = remark + delimiter.join(["label", *"abcd"])
    np.savetxt(path, np.c_[[0, 1, 2], X], delimiter=delimiter, header=header, footer="the end")
    dataset = open_dataset(store, DENSE, path)
    assert (sorted(rows_of(dataset).values()), sorted(labels_of(dataset).values())) == (X.tolist(), [0, 1, 2])
    np.savetxt(path, X, delimiter=delimiter, header=remark.replace("a ", "").strip())
    assert sorted(rows_of(open_dataset(store, DENSE, path)).values()) == X.tolist()


@pytest.mark.parametrize("first", ["", "id", "shop"])
def test_a_row_of_totals_is_no_sample(store, tmp_path, first):
    (path := tmp_path / "a.csv").write_text(f"{first},a,b,c,d\n0,1,2,3,4\n1,1,2,3,4\nTotal,2,4,6,8\n")
    with pytest.raises(InputError, match="line 4 sums up the rows"):
        open_dataset(store, DENSE, path, columns={"x": list("abcd")})


def test_names_above_a_few_classes_are_a_header(read):
    rows = [[f"word{n}", "ab"[n % 2]] for n in range(8)]
    assert read("a.csv", "\n".join(map(",".join, [["tag", "mood"], *rows]))) == (["tag", "mood"], rows)


def test_one_column_may_have_decimal_commas(read):
    assert read("a.csv", "x\n1,5\n2\n2,25\n") == (["x"], [["1,5"], ["2"], ["2,25"]])
