"""Images with the boxes in them, from a COCO JSON file or from YOLO's text files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.lines import read_lines
from calibrant.data.formats.media import MediaFolder
from calibrant.data.formats.table import Table, TableRow, is_image_name, quoted
from calibrant.data.formats.walk import walk
from calibrant.errors import InputError
from calibrant.paths import is_file

MAX_COCO_BYTES = 1 << 30
# Ultralytics allows as much for rounding.
_Share = Annotated[float, Field(ge=-0.01, le=1.01)]
_YOLO_LINE = TypeAdapter(tuple[Annotated[int, Field(ge=0, lt=1 << 31)], list[_Share]])


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    number: int
    is_crowd: bool = False


class LabelledBoxes(NamedTuple):
    boxes: Sequence[Box]
    is_relative: bool = False
    """Whether the image's sides are 1."""
    categories: Mapping[int, str] = {}
    """The name of each number, where those are not the model's."""


@dataclass(slots=True)
class _Image:
    id: int | str
    file_name: str


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


@dataclass(slots=True)
class _Category:
    id: Annotated[int, Field(ge=0, lt=1 << 31)]
    name: str


@dataclass(slots=True)
class _Coco:
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class _BoxFolder(MediaFolder):
    def __init__(self, folder: Path, names: Sequence[str], options: ReadOptions) -> None:
        super().__init__(folder, names, options, has_classes=False)
        self.columns = (*self.images, "label")


class CocoFolder(_BoxFolder):
    def __init__(self, path: Path, folder: Path, labels: Mapping[str, LabelledBoxes], options: ReadOptions) -> None:
        super().__init__(folder, sorted(labels), options)
        self._path, self._labels = path, labels

    @property
    def files(self) -> list[Path]:
        return [self._path, *super().files]

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        for record in super().read(columns):
            yield record._replace(cells=record.cells | {"label": self._labels[record.source]})


class YoloFolder(_BoxFolder):
    """An image without a file of labels shows nothing."""

    @property
    def files(self) -> list[Path]:
        return [*super().files, *filter(None, map(_yolo_file, super().files))]

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        for record in super().read(columns):
            path = _yolo_file(record.cells[self.images[0]])
            boxes = LabelledBoxes(list(_yolo_boxes(path)) if path else [], is_relative=True)
            yield record._replace(cells=record.cells | {"label": boxes})


def open_coco(path: Path, options: ReadOptions) -> Table:
    """The images lie below the file's folder, or below the one above if that is called `annotations`."""
    folder = path.parent.parent if path.parent.name.casefold() == "annotations" else path.parent
    listed = _coco_labels(path)
    labels = _of_images(path, listed, [name for name in walk(folder) if is_image_name(name)])
    if not labels:
        raise InputError(f"None of the images of {path} is in or below {folder}. Put the file beside them.")
    table = CocoFolder(path, folder, labels, options)
    if len(labels) < len(listed):
        table.notes += (f"Passed over {len(listed) - len(labels)} images of {path.name} that are not there.",)
    return table


def open_boxes(folder: Path, images: Sequence[str], jsons: Sequence[str], options: ReadOptions) -> list[Table]:
    """The folder's images that have boxes. COCO keeps those of `val2017` in `annotations` beside it."""
    beside = folder.parent / "annotations" / f"instances_{folder.name}.json"
    tables: list[Table] = []
    left, problem = dict.fromkeys(images), None
    for path in [*(folder / name for name in jsons), *([beside] if beside.is_file() else [])]:
        try:
            listed = _coco_labels(path)
        except InputError as error:
            # Captions and settings lie among the boxes.
            problem = problem or error
            continue
        if labels := _of_images(path, listed, list(left)):
            tables.append(CocoFolder(path, folder, labels, options))
            left = {name: None for name in left if name not in labels}
    if not tables and any(_yolo_file(folder / name) for name in images):
        return [YoloFolder(folder, images, options)]
    if problem and not tables:
        raise problem
    if tables and left:
        tables[0].notes += (f"Passed over {len(left)} images that no COCO file lists.",)
    return tables


def _of_images(path: Path, listed: Mapping[str, LabelledBoxes], images: Sequence[str]) -> dict[str, LabelledBoxes]:
    """By the paths of the images that are there. A name in the file is such a path, or its end, or ends in one."""
    by_name: dict[str, list[str]] = {}
    for image in images:
        by_name.setdefault(image.rpartition("/")[2], []).append(image)
    labels: dict[str, LabelledBoxes] = {}
    for name, boxes in listed.items():
        found = by_name.get(name.rpartition("/")[2], [])
        found = [image for image in found if f"/{image}".endswith(f"/{name}") or name.endswith(f"/{image}")]
        if len(found) > 1:
            # Each split numbers its images from 1, and its file lies in its folder or is named after it.
            places = {path.parent.name, *path.stem.split("_"), ""}
            near = [image for image in found if PurePosixPath(image).parent.name in places]
            if len(near) != 1:
                raise InputError(f"{path}: {quoted(name)} could be {found[0]} or {found[1]}. Give one split's folder.")
            found = near
        labels |= dict.fromkeys(found, boxes)
    return labels


def _coco_labels(path: Path) -> dict[str, LabelledBoxes]:
    status = path.stat()
    if status.st_size > MAX_COCO_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 GiB for COCO's labels. Give those of fewer images.")
    return _parsed(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4)
def _parsed(path: Path, version: object) -> dict[str, LabelledBoxes]:
    """A run opens its data several times, and COCO's own file has 450 MB."""
    try:
        coco = TypeAdapter(_Coco).validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise InputError(f"{path} does not hold boxes in COCO's format ({problem}).") from None
    categories = {each.id: each.name for each in coco.categories}
    boxes: dict[int | str, list[Box]] = {image.id: [] for image in coco.images}
    for at, each in enumerate(coco.annotations):
        if each.image_id not in boxes or each.category_id not in categories:
            raise InputError(f"{path}: annotations.{at} names an image or a category that the file does not list.")
        left, top, width, height = each.bbox
        box = Box(left, top, left + width, top + height, each.category_id, each.iscrowd)
        boxes[each.image_id].append(box)
    return {
        image.file_name.replace("\\", "/").removeprefix("./"): LabelledBoxes(boxes[image.id], False, categories)
        for image in coco.images
    }


def _yolo_file(image: Path) -> Path | None:
    """Under `labels` in place of the innermost `images`, or beside the image."""
    before, is_there, after = image.as_posix().rpartition("/images/")
    places = [Path(f"{before}/labels/{after}")] * bool(is_there) + [image]
    return next((path for place in places if is_file(path := place.with_suffix(".txt"))), None)


def _yolo_boxes(path: Path) -> Iterator[Box]:
    """A line is a class, and then a centre and a size, or the corners of a polygon."""
    for line, text in enumerate(read_lines(path, "utf-8-sig"), 1):
        if not (words := text.split()):
            continue
        try:
            number, shares = _YOLO_LINE.validate_python((words[0], words[1:]))
        except ValidationError:
            number, shares = 0, []
        if len(shares) < 4 or len(shares) % 2:
            raise InputError(
                f"{path} line {line}: {quoted(text.strip())} is no box. "
                "Write a class number, then the centre, width and height as shares of the image."
            )
        across, down = shares[::2], shares[1::2]
        if len(shares) == 4:
            across, down = ([centre - size / 2, centre + size / 2] for centre, size in (across, down))
        yield Box(min(across), min(down), max(across), max(down), number)
