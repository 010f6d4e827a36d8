from itertools import count

import pytest
from support.flow import tiny_model
from support.folders import contents

from calibrant.buckets.bucket import Bucket
from calibrant.buckets.inputs import download_data, download_model
from calibrant.buckets.mirror import origin_of
from calibrant.buckets.results import check_address, is_written, upload_folder
from calibrant.errors import CalibrantError, InputError
from calibrant.modelio.folder_files import RECEIPT
from calibrant.modelio.placing import Receipt

OLD = {"a.onnx": b"1", "b.onnx": b"1", "config.json": b"1", "vocab.txt": b"1"}


def written(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / RECEIPT).write_bytes(Receipt.of(folder).to_bytes())
    return folder


@pytest.mark.parametrize("new", [OLD | {"a.onnx": b"2"}, {"a.onnx": b"2", "b.onnx": b"1", "config.json": b"2"}])
def test_an_outage_at_any_moment_leaves_no_mix_and_the_next_run_completes_it(store, s3, bucket, tmp_path, new):
    before, after = written(tmp_path / "old", OLD), written(tmp_path / "new", new)
    address, states = f"s3://{bucket}/out", set()
    for allowed in count():
        s3.put(f"{bucket}/out", contents(before))
        writes = count()
        s3.refuse = lambda method, _, n=allowed, writes=writes: (
            method not in ("GET", "HEAD") and next(writes) >= n and (500, "InternalError")
        )
        try:
            upload_folder(store, after, Bucket(address))
            break
        except CalibrantError:
            s3.refuse = lambda *_: None
        found = s3.contents(f"{bucket}/out")
        del found[RECEIPT]
        if state := next((name for name, files in {"old": OLD, "new": new}.items() if found == files), None):
            states.add(state)
        else:
            assert not {"a.onnx", "b.onnx"} <= found.keys()
            assert found.items() <= OLD.items() or found.items() <= new.items()
            assert not is_written(address)
            states.add("incomplete")
        upload_folder(store, after, Bucket(address))
        assert s3.contents(bucket) == {f"out/{name}": content for name, content in contents(after).items()}
    assert states == {"old", "new"} | ({"incomplete"} if len(new) < len(OLD) else set())
    assert is_written(address)


@pytest.mark.parametrize(
    ("name", "is_folder", "message"),
    [
        ("m/model.onnx", False, "inputs"),
        ("m", True, "inputs"),
        ("texts/a.txt", False, "inputs"),
        ("m/tokenizer.json", False, "settings"),
        ("documents", False, "is a folder"),
        ("absent/", False, "is a folder"),
        ("documents/letter.txt", False, "not named like a model"),
        ("documents", True, "holds letter.txt"),
        ("edited", True, "holds config.json"),
        ("int8.onnx", True, "names a file"),
        ("", True, "whole bucket"),
    ],
)
def test_refused(store, s3, bucket, tmp_path, name, is_folder, message):
    s3.put(
        bucket, {"m/model.onnx": tiny_model().SerializeToString(), "texts/a.txt": b"a", "documents/letter.txt": b"a"}
    )
    s3.put(f"{bucket}/edited", contents(written(tmp_path / "old", OLD)) | {"config.json": b"mine"})
    read = [
        download_model(store, f"s3://{bucket}/m/model.onnx").path,
        download_data(store, f"s3://{bucket}/texts/a.txt"),
    ]
    with pytest.raises(InputError, match=message):
        check_address(store, f"s3://{bucket}/{name}", [origin_of(store, path) for path in read], is_folder=is_folder)


def test_a_bucket_that_does_not_exist_is_refused_before_the_run(store, bucket):
    with pytest.raises(InputError, match="does not exist"):
        check_address(store, f"s3://{bucket}x/int8.onnx", [], is_folder=False)
