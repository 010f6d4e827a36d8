"""Results into a bucket. An object appears whole, but a bucket cannot rename a folder: see `_replace_folder`."""

import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from calibrant.buckets.bucket import Bucket
from calibrant.buckets.mirror import mirror_of
from calibrant.errors import CalibrantError
from calibrant.modelio.destination import SETTINGS_SUFFIXES, refusal
from calibrant.modelio.export import write_model
from calibrant.modelio.folder_files import RECEIPT
from calibrant.modelio.placing import Receipt, foreign_file
from calibrant.records import Ref
from calibrant.store.gc import held_download
from calibrant.store.objects import Store


def check_address(store: Store, address: str, read: Collection[str], *, is_folder: bool) -> None:
    """As `check_destination` does for a path. `read` has the addresses of inputs."""
    bucket = Bucket(address)
    bucket.check_exists()
    if problem := _problem(store, bucket, read, is_folder):
        raise refusal(address, problem, is_folder=is_folder)


def upload_model(store: Store, graph: Ref, address: str) -> list[str]:
    """As `write_model` does for a path. Weights apart are named by their content, and go before their model."""
    bucket = Bucket(address)
    out = PurePosixPath(bucket.key)
    with TemporaryDirectory(dir=store.scratch) as scratch:
        files = write_model(store, graph, staged := Path(scratch, out.name))
        keys = {file: str(out.parent / file.relative_to(scratch)) for file in files}
        if staged.is_dir():
            upload_folder(store, staged, bucket)
        else:
            for file in reversed(files):
                bucket.upload(file, keys[file])
    return list(map(bucket.address_of, keys.values()))


def upload_folder(store: Store, staged: Path, bucket: Bucket) -> None:
    """The runs of a home take turns."""
    with held_download(store, f"writing {bucket.address_of(bucket.key)}"):
        _replace_folder(store, bucket, staged)


def is_written(address: str) -> bool:
    bucket = Bucket(address)
    if bucket.file(bucket.key):
        return True
    names = _names(bucket)
    receipt = Receipt.parse(bucket.read(f"{bucket.key}/{RECEIPT}")) if RECEIPT in names else None
    return receipt is not None and receipt.earlier is None and receipt.sha256.keys() <= names


def _problem(store: Store, bucket: Bucket, read: Collection[str], is_folder: bool) -> str | None:
    address, suffix = bucket.address_of(bucket.key), PurePosixPath(bucket.key).suffix.lower()
    if "/" not in bucket.key:
        return "is a whole bucket"
    if suffix in SETTINGS_SUFFIXES:
        return "is named like a file of settings"
    places = [f"{origin.removesuffix('/')}/" for origin in read]
    if any(place.startswith(f"{address}/") or address.startswith(place) for place in places):
        return "overlaps the run's inputs: the model, its weights or the data"
    if not is_folder:
        if bucket.address.endswith("/") or _names(bucket):
            return "is a folder"
        return "exists, and is not named like a model" if suffix != ".onnx" and bucket.file(bucket.key) else None
    if suffix == ".onnx" or bucket.file(bucket.key):
        return "names a file, and a model that comes as a folder is written as one"
    foreign = _earlier_result(store, bucket)[1]
    return foreign and f"holds {foreign}, which Calibrant did not write or which has changed since"


def _earlier_result(store: Store, bucket: Bucket) -> tuple[dict[str, str], str | None]:
    """The digests of the folder's files, and a file that is not Calibrant's. Only a result is downloaded to see."""
    if not (names := _names(bucket)):
        return {}, None
    receipt = Receipt.parse(bucket.read(f"{bucket.key}/{RECEIPT}")) if RECEIPT in names else None
    if foreign := [name for name in sorted(names) if not (receipt and (name == RECEIPT or receipt.digests(name)))]:
        return {}, foreign[0]
    with mirror_of(store, bucket, "result") as mirror:
        mirror.fetch(lambda: bucket.below(bucket.key))
    return Receipt.of(mirror.path(bucket.key)).sha256, foreign_file(mirror.path(bucket.key))


def _replace_folder(store: Store, bucket: Bucket, staged: Path) -> None:
    """All is uploaded beside the folder first, and then copied inside the bucket, which takes moments.

    If more than one file changes, the old ONNX files go first and the new come last: the folder never loads as a mix.
    """
    out, new = PurePosixPath(bucket.key), Receipt.of(staged)
    earlier, foreign = _earlier_result(store, bucket)
    if foreign:
        raise refusal(bucket.address, f"now holds {foreign}, which Calibrant did not write", is_folder=True)
    changed = {name for name in new.sha256.keys() | earlier.keys() if new.sha256.get(name) != earlier.get(name)}
    if len(changed) > 1:
        changed |= {name for name in new.sha256 if _is_graph(name)}
    coming = sorted(changed & new.sha256.keys(), key=lambda name: (_is_graph(name), name))
    going = sorted(changed & earlier.keys(), key=lambda name: (not _is_graph(name), name))
    uploads = out.with_name(f".calibrant-{out.name}")
    pending = uploads / uuid.uuid4().hex
    try:
        for name in coming:
            bucket.upload(staged / name, str(pending / name))
        bucket.write(str(out / RECEIPT), new.model_copy(update={"earlier": earlier}).to_bytes())
        bucket.remove(str(out / name) for name in going if len(changed) > 1 or name not in coming)
        for name in coming:
            bucket.copy(str(pending / name), str(out / name))
        bucket.write(str(out / RECEIPT), new.to_bytes())
    finally:
        # What an outage leaves goes with the next run's.
        with suppress(CalibrantError):
            bucket.remove(bucket.below(str(uploads)))


def _names(bucket: Bucket) -> set[str]:
    return {key.removeprefix(f"{bucket.key}/") for key in bucket.below(bucket.key)}


def _is_graph(name: str) -> bool:
    return name.endswith(".onnx")
