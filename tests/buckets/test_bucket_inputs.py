import sys
import traceback

import onnx
import pytest
from fsspec.registry import _registry
from support.flow import tiny_model
from support.folders import contents, write_seq2seq
from support.s3 import KEY, SECRET

from calibrant.buckets.inputs import download_data, download_model
from calibrant.errors import CalibrantError, InputError
from calibrant.modelio.load import load_model
from calibrant.modelio.locate import sibling


def test_a_model_comes_with_its_weights_and_companions_alone(store, s3, bucket, tmp_path):
    (folder := tmp_path / "m/onnx").mkdir(parents=True)
    onnx.save(tiny_model(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    s3.put(f"{bucket}/m", contents(tmp_path / "m") | {"tokenizer.json": b"{}", "onnx/model_q4.onnx": b"large"})
    path = download_model(store, address := f"s3://{bucket}/m/onnx/model.onnx").path
    assert s3.downloads() == ["m/onnx/model.onnx", "m/onnx/weights.bin", "m/tokenizer.json"]
    assert load_model(store, path) == load_model(store, folder / "model.onnx")
    assert sibling(str(path), "tokenizer.json").read_text() == "{}"
    s3.files.rm_file(f"{bucket}/m/onnx/weights.bin")
    with pytest.raises(InputError, match=r"s3://\w+/m/onnx/weights\.bin is a part of the model, and is missing"):
        download_model(store, address)


def test_of_a_folder_what_is_used_is_downloaded(store, s3, bucket, tmp_path):
    source = write_seq2seq(tmp_path / "source")
    s3.put(f"{bucket}/t5", contents(source) | {"model.safetensors": b"large"})
    found = download_model(store, f"s3://{bucket}/t5/")
    assert contents(found.path) == contents(source)
    assert "model.safetensors" in found.notes[0]


def test_only_what_has_changed_is_downloaded_again(store, s3, bucket):
    files = {"a.txt": b"a", "b.txt": b"b", "c.txt": b"c", "more/d.txt": b"d"}
    s3.put(f"{bucket}/texts", files | {"more": b"", "empty/": b""})
    s3.put(f"{bucket}/texts2", files)
    folder = download_data(store, f"s3://{bucket}/texts")
    assert contents(folder) == files
    s3.put(f"{bucket}/texts", {"a.txt": b"A", "b.txt": b"b"})
    s3.files.rm_file(f"{bucket}/texts/more/d.txt")
    s3.files.rm_file(f"{bucket}/texts/more")
    (folder / "c.txt").write_text("damaged")
    s3.downloads()
    assert contents(download_data(store, f"s3://{bucket}/texts")) == {"a.txt": b"A", "b.txt": b"b", "c.txt": b"c"}
    assert s3.downloads() == ["texts/a.txt", "texts/c.txt"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("*.csv", ["a.csv", "x[1].csv"]), ("**/b.csv", ["day=1/b.csv", "day=2/b.csv"]), ("day=1*", ["b.csv", "c.txt"])],
)
def test_a_glob(store, s3, bucket, pattern, names):
    s3.put(bucket, dict.fromkeys(("a.csv", "x[1].csv", "day=1/b.csv", "day=1/c.txt", "day=2/b.csv"), b"x"))
    assert sorted(contents(download_data(store, f"s3://{bucket}/{pattern}"))) == names
    assert download_data(store, f"s3://{bucket}/x[1].csv").is_file()


@pytest.mark.parametrize("fetch", [download_data, download_model])
@pytest.mark.parametrize("address", ["s3://{}/absent", "s3://{}x/a.onnx", "s3://{}/../a", "s3://", "s3://{}//a"])
def test_an_address_of_nothing_is_bad_input(store, bucket, fetch, address):
    with pytest.raises(InputError):
        fetch(store, address.format(bucket))


def test_a_key_cannot_lead_out_of_the_copy(store, s3, bucket):
    s3.files.call_s3("put_object", Bucket=bucket, Key="texts/../../../../escaped.txt", Body=b"x")
    with pytest.raises(InputError, match="in its key"):
        download_data(store, f"s3://{bucket}/texts")
    assert not list(store.home.parent.rglob("escaped.txt"))


def test_an_object_that_changes_meanwhile_is_not_taken(store, s3, bucket):
    s3.put(bucket, {"a.txt": b"old"})

    def overwrite(method, path):
        if method == "GET" and path.endswith("a.txt"):
            s3.refuse = lambda *_: None
            s3.put(bucket, {"a.txt": b"new"})

    s3.refuse = overwrite
    with pytest.raises(CalibrantError, match="changed while it was being read"):
        download_data(store, f"s3://{bucket}/a.txt")
    assert download_data(store, f"s3://{bucket}/a.txt").read_text() == "new"


@pytest.mark.parametrize(("refusal", "code"), [((403, "InvalidAccessKeyId"), 2), ((500, "InternalError"), 1)])
def test_a_failure_is_never_taken_for_fewer_files_and_quotes_no_credential(store, s3, bucket, refusal, code):
    s3.put(f"{bucket}/texts", {"a.txt": b"a", "b.txt": b"b"})
    for failing in (f"/{bucket}", f"/{bucket}/texts/b.txt"):
        s3.refuse = lambda method, path, failing=failing: method == "GET" and path == failing and refusal
        with pytest.raises(CalibrantError) as raised:
            download_data(store, f"s3://{bucket}/texts")
        text = "".join(traceback.format_exception(raised.value))
        assert (raised.value.exit_code, KEY in text, SECRET in text) == (code, False, False)


def test_a_missing_library_is_named_by_its_extra(store, bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(_registry, "s3", raising=False)
    with pytest.raises(InputError, match="`s3` extra"):
        download_data(store, f"s3://{bucket}/a.txt")
