"""A file, a folder or a glob, as tables."""

import errno
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from calibrant.config.addresses import refuse_address
from calibrant.config.metrics import TRANSCRIPT_NAMES
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.arrow import open_arrow, open_parquet
from calibrant.data.formats.box_labels import open_boxes, open_coco
from calibrant.data.formats.conll import ConllTable, looks_like_conll
from calibrant.data.formats.delimited import DelimitedTable
from calibrant.data.formats.folder_columns import folder_classes, partitions_of, with_columns
from calibrant.data.formats.header import named_columns
from calibrant.data.formats.json_rows import JsonLinesTable, open_json
from calibrant.data.formats.media import MediaFolder, MediaTable
from calibrant.data.formats.npy import ArrayTable, open_npy, open_npz
from calibrant.data.formats.npy_sets import NpySet, find_sets
from calibrant.data.formats.onnx_sets import INPUT_FILE, OnnxSet
from calibrant.data.formats.plain_text import open_text
from calibrant.data.formats.table import (
    LABEL_NAMES,
    Table,
    find_column,
    in_one_order,
    is_clip,
    is_image_name,
    listed,
    plain_name,
    quoted,
)
from calibrant.data.formats.walk import is_in_home, is_stray, walk
from calibrant.errors import InputError
from calibrant.paths import exists, is_file

Reader = Callable[[Path, ReadOptions], Table]

_TEXT_READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv"), DelimitedTable),
    **dict.fromkeys((".jsonl", ".ndjson"), lambda path, options: JsonLinesTable(path, options.encoding)),
    ".json": lambda path, options: open_json(path, options.encoding),
    ".txt": open_text,
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), lambda path, options: ConllTable(path, options.encoding)),
}
READERS: dict[str, Reader] = {
    ".npy": lambda path, _: open_npy(path),
    ".npz": lambda path, _: open_npz(path),
    **dict.fromkeys((".parquet", ".pq"), lambda path, _: open_parquet(path)),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), lambda path, _: open_arrow(path)),
    **_TEXT_READERS,
    **{f"{suffix}.gz": reader for suffix, reader in _TEXT_READERS.items()},
}
FORMATS = ".npz, .npy, .parquet, .arrow, .csv, .tsv, .jsonl, .txt, .conll, images, audio or test_data_set_* folders"

# Among other files, .txt and .json are often notes or settings, so they count for less.
_KIND_WEIGHTS = dict.fromkeys(("ONNX tensors", "arrays", "tables", "images", "clips"), 1.0) | {
    "text files": 0.3,
    "JSON files": 0.0,
}

# Models, code and settings, which nobody takes for data. A run's own output is among them.
_NEVER_DATA = re.compile(
    r".*\.(onnx(_data)?|data|md|py|ipynb|ya?ml|log|html|lock|crc)"
    r"|(.*/)?(.*config|tokenizer|vocab|special_tokens_map|dataset_(infos?|dict)|state)\.json"
)
# What `datasets` keeps of each `map` and `filter`, beside the data itself.
_CACHE = re.compile(r"(.*/)?cache-[^/]*\.arrow")


def open_files(
    spec: str, options: ReadOptions, inputs: Collection[str] = (), *, boxes: bool = False
) -> Iterator[Table]:
    """The tables one at a time, so that a folder of many is never held at once. Files may be named after `inputs`.

    With `boxes`, COCO's and YOLO's labels are looked for.
    """
    path = Path(os.path.expanduser(spec)).absolute()  # noqa: PTH111 (`Path.expanduser` raises on ~draft.txt)
    if path.is_file() and not is_image_name(path.name) and not is_clip(path.name):
        yield open_coco(path, options) if boxes and _suffix(path.name) == ".json" else _open_file(path, options)
        return
    folder, names = _list(spec, path)
    kinds = defaultdict(list)
    candidates = [name for name in names if not _NEVER_DATA.fullmatch(name.casefold())]
    for name in [name for name in candidates if not _CACHE.fullmatch(name)] or candidates:
        if kind := _kind_of(name):
            kinds[kind].append(name)
    if not kinds:
        found = f"only {listed(names)}" if names else "no files"
        raise InputError(f"{spec} holds {found}. Give {FORMATS}, or a module:function that reads your format.")
    kind = max(_KIND_WEIGHTS, key=lambda kind: (len(kinds.get(kind, ())) * _KIND_WEIGHTS[kind], kind in kinds))
    read = kinds[kind]
    if boxes and kind == "images" and (labelled := open_boxes(folder, read, kinds["JSON files"], options)):
        read, tables = [*read, *kinds["JSON files"], *kinds["text files"]], iter(labelled)
    elif kind in ("images", "clips"):
        media = list(_open_media(folder, read, kinds["tables"], options))
        read, tables = [*read, *(os.path.relpath(table.origin, folder) for table in media)], iter(media)
    elif kind == "arrays" and (sets := _find_sets(read, options, inputs)):
        read = [name for files in sets for name in files.values()]
        paths = ({column: folder / name for column, name in files.items()} for files in sets)
        tables = (NpySet(files, is_one_of_many=len(sets) > 1) for files in paths)
    else:
        tables = _open_many(folder, read, options, inputs)
    others = sorted(set(candidates).difference(read))
    notes = (f"Passed over in {quoted(folder.name)}: {listed(others)}.",) if others else ()
    for table in in_one_order(tables):
        table.notes += notes
        table.folders = Path(os.path.relpath(table.origin, folder)).parts[:-1]
        yield table


@contextmanager
def unreadable_reported() -> Iterator[None]:
    """A file that the user may not read is bad input. A full disk is not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            raise
        raise InputError(f"Cannot open {error.filename}: {error.strerror}.") from None


def _list(spec: str, path: Path) -> tuple[Path, list[str]]:
    """A folder, and the files below it that are meant."""
    if path.is_dir():
        return path, walk(path)
    if path.is_file():
        return path.parent, [path.name]
    refuse_address(spec, "the data")
    if exists(path):
        raise InputError(f"{spec} is a pipe or a device, which cannot be read twice. Save the data as a file.")
    found = glob.glob(os.path.expanduser(spec), recursive=True)  # noqa: PTH111, PTH207
    matches = [
        Path(match).absolute() for match in found if not is_stray(Path(match).name, is_folder=Path(match).is_dir())
    ]
    ours = {parent for parent in {match.parent for match in matches} if is_in_home(parent)}
    matches = [match for match in matches if match.parent not in ours]
    if not matches:
        problem = "matches no file" if glob.has_magic(spec) else "does not exist"
        raise InputError(f"The data {spec} {problem}. Check the path.")
    folder = Path(os.path.commonpath([match.parent for match in matches]))
    files = {match for match in matches if is_file(match)}
    files |= {match / name for match in matches if match.is_dir() for name in walk(match)}
    return folder, sorted(file.relative_to(folder).as_posix() for file in files)


def _suffix(name: str) -> str:
    plain = name.casefold()
    return PurePosixPath(plain.removesuffix(".gz")).suffix + (".gz" if plain.endswith(".gz") else "")


def _kind_of(name: str) -> str | None:
    if is_image_name(name):
        return "images"
    if is_clip(name):
        return "clips"
    if INPUT_FILE.fullmatch(name.rpartition("/")[2]):
        return "ONNX tensors"
    suffix = _suffix(name)
    special = {".npy": "arrays", ".npz": "arrays", ".txt": "text files", ".json": "JSON files"}
    return special.get(suffix.removesuffix(".gz"), "tables") if suffix in READERS else None


def _open_file(path: Path, options: ReadOptions) -> Table:
    if (reader := READERS.get(_suffix(path.name))) is None:
        raise InputError(f"{path} is of no known format. Give {FORMATS}, or a module:function that reads it.")
    if reader in (open_text, DelimitedTable) and looks_like_conll(path, options.encoding):
        return ConllTable(path, options.encoding)
    table = reader(path, options)
    return MediaTable(table, path.parent, options) if table.names_images or table.clips else table


def _find_sets(names: list[str], options: ReadOptions, inputs: Collection[str]) -> list[dict[str, str]]:
    columns = (options.columns.get(name, (name,)) for name in inputs if name not in options.constants)
    fed = {plain_name(name) for given in columns for name in given}
    return find_sets(names, fed, named_columns(options)) if inputs else []


def _open_many(folder: Path, names: list[str], options: ReadOptions, inputs: Collection[str]) -> Iterator[Table]:
    wanted = named_columns(options).union(map(plain_name, inputs))
    classes, notes = folder_classes(names) if options.label is None else ({}, ())
    # Folders with numbers more often hold shards, years or single samples than classes.
    numbers = {name for name in classes.values() if name.isdecimal()}
    are_classes = not numbers or (_kind_of(names[0]) == "text files" and numbers == set(map(str, range(len(numbers)))))
    sets = defaultdict(list)
    for name in names:
        if (path := folder / name).suffix == ".pb":
            sets[path.parent].append(path)
            continue
        table = with_columns(_open_file(path, options), partitions_of(name, wanted))
        if isinstance(table, ArrayTable):
            table.may_be_one_feed = len(names) > 1
        if are_classes and not find_column(table.columns, *LABEL_NAMES, "score") and not table.clips:
            table = with_columns(table, {"label": classes[name]} if classes else {})
            table.notes += notes
        yield table
    yield from (OnnxSet(place, files) for place, files in sets.items())


def _open_media(folder: Path, media: list[str], tables: list[str], options: ReadOptions) -> Iterator[Table]:
    """By the table that names them and has labels, if there is one: or one in each folder, called metadata."""
    usual = LABEL_NAMES + (TRANSCRIPT_NAMES if is_clip(media[0]) else ())
    wanted = (options.label,) if options.label else usual
    labelled = []
    for name in tables if options.label is not False else ():
        try:
            table = READERS[_suffix(name)](folder / name, options)
        except InputError:
            if any(word in name.casefold() for word in ("label", "metadata", "transcript")):
                raise
            continue
        if (table.names_images or table.clips) and find_column(table.columns, *wanted):
            labelled.append(name)
    described = {path.parent for path in map(PurePosixPath, labelled) if path.stem == "metadata"}
    if len(labelled) > max(1, len(described)):
        raise InputError(f"{folder} has several tables of labels: {listed(labelled)}. Give one of them as the data.")
    yield from (_open_file(folder / name, options) for name in labelled)
    if not labelled:
        yield MediaFolder(folder, media, options)
