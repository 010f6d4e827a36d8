"""Which objects a model or data in a bucket consists of."""

import glob
import posixpath
import re
from functools import partial
from itertools import takewhile
from pathlib import Path

from calibrant.buckets.bucket import Bucket, Versions
from calibrant.buckets.mirror import Mirror, mirror_of
from calibrant.errors import InputError
from calibrant.modelio.folder_files import COMPANION, FolderFiles
from calibrant.modelio.locate import Located, external_locations
from calibrant.store.objects import Store


def download_data(store: Store, address: str) -> Path:
    """A file; or a folder that holds what is below the address, or what its glob matches."""
    bucket = Bucket(address)
    with mirror_of(store, bucket, "data") as mirror:
        key = bucket.key
        if mirror.fetch(lambda: bucket.file(key) or bucket.below(key)):
            return mirror.path(key)
        if keys := glob.has_magic(key) and mirror.fetch(partial(_matches, bucket)):
            return mirror.path(posixpath.commonpath(map(posixpath.dirname, keys)))
    raise InputError(f"The data {address} matches no object. Check the address.")


def download_model(store: Store, address: str) -> Located:
    """A file with its weights and the companions beside it, or what is needed of a folder."""
    bucket = Bucket(address)
    with mirror_of(store, bucket, "model") as mirror:
        key, notes = bucket.key, tuple[str, ...]()
        if bucket.file(key):
            graphs, folder = [key], posixpath.dirname(key)
            mirror.fetch(partial(_companions, bucket, folder))
        else:
            if not (names := [name.removeprefix(f"{key}/") for name in bucket.below(key)]):
                raise InputError(f"There is no model at {address}. Check the address.")
            found, folder = FolderFiles.among(names, address, exported_from=posixpath.basename(key)), key
            graphs, notes = [f"{key}/{name}" for name in found.models + found.branches], found.notes
            _fetch_each(bucket, mirror, [f"{key}/{name}" for name in found.companions])
        if folder.endswith("/onnx"):
            mirror.fetch(partial(_companions, bucket, posixpath.dirname(folder)))
        for graph in graphs:
            _fetch_each(bucket, mirror, [graph])
            beside = (posixpath.join(graph, "..", name) for name in external_locations(mirror.path(graph)))
            _fetch_each(bucket, mirror, list(map(posixpath.normpath, beside)))
        return Located(mirror.path(key), notes)


def _fetch_each(bucket: Bucket, mirror: Mirror, keys: list[str]) -> None:
    fetched = mirror.fetch(lambda: {name: version for key in keys for name, version in bucket.file(key).items()})
    if missing := sorted(set(keys) - set(fetched)):
        raise InputError(f"{bucket.address_of(missing[0])} is a part of the model, and is missing.")


def _companions(bucket: Bucket, folder: str) -> Versions:
    return {key: version for key, version in bucket.inside(folder).items() if COMPANION.fullmatch(Path(key).name)}


def _matches(bucket: Bucket) -> Versions:
    """A folder that matches stands for all below it, as on a disk."""
    from fsspec.utils import glob_translate

    if not (start := "/".join(takewhile(lambda part: not glob.has_magic(part), bucket.key.split("/")))):
        raise InputError(f"{bucket.address} has a wildcard in its bucket's name. Name one bucket.")
    patterns = [re.compile(glob_translate(bucket.key + end)) for end in ("", "/**")]
    return {key: version for key, version in bucket.below(start).items() if any(each.match(key) for each in patterns)}
