"""Whether a model is a detector, and of which kind: told by its graph, its metadata and what it returns."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.detection.boxes import Boxes
from calibrant.detection.head import BoxFormat, Columns, Head, Size, grid_cells
from calibrant.detection.metadata import Metadata, read_metadata
from calibrant.graph.scopes import bodies, walk

STRIDES = (4, 8, 16, 32, 64, 128)
LEVELS = [STRIDES[first:last] for first, last in combinations(range(len(STRIDES) + 1), 2)]
ANCHORS = (1, 3)
# Most of a trained head's lines are background. Random weights, or a Sigmoid that means something else, give a half.
BACKGROUND = 0.2
# A head with objectness leaves its classes untrained on background, so that the best of them is above this.
UNTRAINED = 0.02
FEWEST_QUERIES = 10
# Three for each of a whole body's 133 keypoints fit. More are a mask.
MOST_KEYPOINT_COLUMNS = 512
# Where a list in one tensor has its box, score, class and image: YOLOv7, YOLO-NAS, SSD, YOLO, its variant, Paddle.
PACKINGS = ((1, 6, 5, 0), (1, 5, 6, 0), (3, 2, 1, 0), (0, 4, 5, None), (0, 5, 4, None), (2, 1, 0, None))

Answer = tuple[Size | None, Sequence[Array]]
"""The size of a batch's images, and the model's outputs."""


@dataclass(frozen=True)
class Clues:
    """What the file shows."""

    ranked: frozenset[int]
    """The outputs that come after a TopK."""
    suppressed: frozenset[int]
    """Those that come after NMS."""
    metadata: Metadata | None

    @classmethod
    def of(cls, model: ir.Model) -> Clues:
        return cls(_after(model, "TopK"), _after(model, "NonMaxSuppression"), read_metadata(model.metadata_props))


def _after(model: ir.Model, op_type: str) -> frozenset[int]:
    reached: set[ir.Value | None] = set()
    for node in model.graph:
        within = [node, *(inner for body in bodies(node) for inner in walk(body))]
        if any(each.op_type == op_type or not reached.isdisjoint(each.inputs) for each in within):
            reached.update(node.outputs)
    return frozenset(index for index, output in enumerate(model.graph.outputs) if output in reached)


def recognise(clues: Clues, answers: Sequence[Answer], *, without: Collection[int] = ()) -> Head | None:
    """`without` are outputs that the user wants read in another way."""
    sizes = [size for size, _ in answers]
    if None in sizes:
        return None
    seen = _Seen(clues, [outputs for _, outputs in answers], list(filter(None, sizes)), without)
    with np.errstate(all="ignore"):
        if not (head := next((head for heads in (_queries, _lists, _dense) for head in heads(seen)), None)):
            return None
        extras = tuple(part for extra in head.extras for part in _keypoints(seen, head, extra) or [extra])
    return head.model_copy(update={"extras": extras})


class _Seen:
    def __init__(self, clues: Clues, answers: list[Sequence[Array]], sizes: list[Size], without: Collection[int]):
        self.clues, self.answers, self.sizes = clues, answers, sizes
        self.shapes = {
            index: [outputs[index].shape for outputs in answers]
            for index, output in enumerate(answers[0])
            if index not in without and isinstance(output, np.ndarray) and output.dtype.kind in "fiub"
        }
        self.floats = [index for index in self.shapes if answers[0][index].dtype.kind == "f"]

    def width(self, index: int, *ranks: int, axis: int = -1) -> int:
        """The length of an axis if it never changes, and the output has one of these ranks. Else 0."""
        found = {(len(shape), shape[axis]) if len(shape) in ranks else (0, 0) for shape in self.shapes[index]}
        return found.pop()[1] if len(found) == 1 else 0

    def leading(self, index: int, axes: int) -> list[tuple[int, ...]]:
        return [shape[:axes] for shape in self.shapes[index]]

    def columns(self, head: Head, columns: Columns) -> int:
        """How many there are, or 0 if that changes, as with masks that are as large as each image."""
        found = {head.table(outputs, columns).shape[2] for outputs in self.answers}
        return found.pop() if len(found) == 1 else 0

    def values(self, head: Head, columns: Columns) -> Array:
        """[the lines of all images, columns]"""
        return np.concatenate([lines for outputs in self.answers for lines in head.table(outputs, columns)])

    def bounded_columns(self, head: Head, output: int) -> int:
        """How many columns after the box's stay between 0 and 1."""
        tables = (head.table(outputs, Columns(output=output, start=4)) for outputs in self.answers)
        inside = np.all([(table.min((0, 1)) >= 0) & (table.max((0, 1)) <= 1) for table in tables], 0)
        return int(np.append(inside, False).argmin())

    def lines(self, head: Head) -> Iterator[Boxes]:
        for outputs, size in zip(self.answers, self.sizes, strict=True):
            yield from head.lines(outputs, size)

    def is_sparse(self, head: Head) -> bool:
        return bool(np.median(np.concatenate([boxes.scores for boxes in self.lines(head)])) < BACKGROUND)


def _span(output: int, start: int, count: int = 1) -> Columns:
    return Columns(output=output, start=start, stop=start + count)


def _queries(seen: _Seen) -> Iterator[Head]:
    """DETR and its kin: a relative box and class scores for each query, in no order that matters."""
    for index in seen.floats:
        if (width := seen.width(index, 3)) < 4 or seen.width(index, 3, axis=1) < FEWEST_QUERIES:
            continue
        head = Head(name="DETR", box=_span(index, 0, 4), scores=Columns(output=index, start=4))
        box = seen.values(head, head.box)
        if not _is_bounded(box):
            continue
        head = head.model_copy(update={"box_format": _format_of(box), "is_relative": True})
        if width > 4 and index in seen.clues.ranked and seen.bounded_columns(head, index) == width - 4:
            is_list = any(_is_whole(column) for column in seen.values(head, head.scores).T) or width == 5
            yield from [head] * (not is_list and seen.is_sparse(head))
        for other in seen.floats if width == 4 else ():
            if other == index or not seen.width(other, 3) or seen.leading(other, 2) != seen.leading(index, 2):
                continue
            logits = seen.values(head, Columns(output=other))
            has_background = logits.shape[1] > 1 and np.mean(logits.argmax(1) == logits.shape[1] - 1) > 0.5
            reading = {"scores": Columns(output=other), "activation": "softmax" if has_background else "sigmoid"}
            if logits.min() < 0 and seen.is_sparse(found := head.model_copy(update=reading)):
                yield found


def _lists(seen: _Seen) -> Iterator[Head]:
    """What is left after NMS or TopK, in one tensor or in several."""
    clues = seen.clues
    chosen = [index for index in seen.shapes if index in clues.ranked | clues.suppressed]
    for index in sorted(chosen, key=lambda index: seen.width(index, 2, 3)):
        if (width := seen.width(index, 2, 3)) < 4:
            continue
        axes = len(seen.shapes[index][0]) - 1
        plain = Head(name="a list of detections", box=_span(index, 0, 4), scores=_span(index, 4), batched=axes == 2)
        beside = [each for each in chosen if each != index and seen.leading(each, axes) == seen.leading(index, axes)]
        singles = [each for each in beside if seen.columns(plain, Columns(output=each)) == 1]
        if not (head := _spread(seen, plain, singles) if width <= 5 else _packed(seen, plain)):
            continue
        lengths = {shape[-2] for shape in seen.shapes[index]}
        is_vouched_for = index in clues.suppressed or (clues.metadata and clues.metadata.end_to_end)
        if not (is_vouched_for or (min(lengths) > 1 and _is_sorted(seen, head))):
            continue
        box = seen.values(head, head.box)[seen.values(head, head.scores)[:, 0] > 0]
        counts = (each for each in chosen if each not in beside and _counts_lines(seen, head, each))
        extras = (*head.extras, *(Columns(output=each) for each in beside if each not in head.outputs))
        settled = {"box_format": _format_of(box), "is_relative": _is_relative(box), "extras": extras}
        length = lengths.pop() if len(lengths) == 1 else None
        yield head.model_copy(update=settled | {"count": next(counts, None), "length": length})


def _packed(seen: _Seen, plain: Head) -> Head | None:
    index = plain.box.output
    table = seen.values(plain, Columns(output=index))
    width = table.shape[1]
    fitting = [
        (box, score, label, image)
        for box, score, label, image in PACKINGS
        if (image is None or (width == 7 and _is_whole(table[:, image]) and not _is_whole(table[:, box : box + 4])))
        and _is_score(table[:, score])
        and _is_whole(table[:, label])
    ]
    if not fitting:
        return None
    # With one class, its number would also do for a score.
    box, score, label, image = min(fitting, key=lambda packing: _is_whole(table[:, packing[1]]))
    return plain.model_copy(
        update={
            "box": _span(index, box, 4),
            "scores": _span(index, score),
            "label": _span(index, label),
            "image": None if image is None or plain.batched else _span(index, image),
            "extras": (Columns(output=index, start=6),) * (image is None and width > 6),
        }
    )


def _spread(seen: _Seen, plain: Head, singles: list[int]) -> Head | None:
    """Classes in an output of their own, if any, and scores there or after the box."""
    others = [Columns(output=index) for index in singles]
    own = [plain.scores] * (seen.width(plain.box.output, 2, 3) == 5)
    scores = [each for each in own or others if each.output in seen.floats and _is_score(seen.values(plain, each))]
    if not scores:
        return None
    score = min(scores, key=lambda each: _is_whole(seen.values(plain, each)))
    labels = (each for each in others if each != score and _is_whole(seen.values(plain, each)))
    return plain.model_copy(update={"scores": score, "label": next(labels, None)})


def _counts_lines(seen: _Seen, head: Head, index: int) -> bool:
    tables = ((outputs[index], head.table(outputs, head.box)) for outputs in seen.answers)
    return all(count.size == len(box) and _is_whole(count) and count.max() <= box.shape[1] for count, box in tables)


def _is_sorted(seen: _Seen, head: Head) -> bool:
    """A TopK of classes, such as a classifier's best five, is sorted along the other axis."""
    is_ranked = all((np.diff(head.table(outputs, head.scores), axis=1) <= 1e-6).all() for outputs in seen.answers)
    return is_ranked and not (np.diff(seen.values(head, head.box)) <= 0).all()


def _dense(seen: _Seen) -> Iterator[Head]:
    """A line for each cell of a few grids, and each anchor in it."""
    stated = seen.clues.metadata
    for index in seen.floats:
        for transposed in (True, False):
            width = seen.width(index, 3, axis=1 if transposed else 2)
            lines = [shape[2 if transposed else 1] for shape in seen.shapes[index] if width > 4]
            if not lines or not (grid := _grid_of(lines, seen.sizes)):
                continue
            head = Head(name="", box=_span(index, 0, 4), scores=_span(index, 4), transposed=transposed, is_dense=True)
            if not (bounded := seen.bounded_columns(head, index)):
                continue
            box = seen.values(head, head.box)
            box_format = _dense_format(box, grid, seen.sizes)
            # Any features would do for YOLOX's offsets, so all that follows them must be its scores.
            if box_format == "grid" and bounded < max(2, width - 4):
                continue
            if stated and 0 <= bounded - len(stated.names) <= 1:
                has_objectness = bounded > len(stated.names) and not transposed
                bounded = len(stated.names) + has_objectness
            else:
                has_objectness = bounded > 1 and (box_format == "grid" or _has_objectness(seen, head, bounded, grid[0]))
            family = "YOLOX" if box_format == "grid" else "YOLOv5" if has_objectness else "YOLOv8"
            found = {
                "name": f"a head like {family}'s",
                "objectness": _span(index, 4) if has_objectness else None,
                "scores": _span(index, 4 + has_objectness, bounded - has_objectness),
                "extras": (Columns(output=index, start=4 + bounded),) * (width > 4 + bounded),
                "box_format": box_format,
                "strides": grid[1],
                "is_relative": box_format != "grid" and _is_relative(box),
            }
            if box_format and seen.is_sparse(head := head.model_copy(update=found)):
                yield head


def _grid_of(lines: list[int], sizes: list[Size]) -> tuple[int, tuple[int, ...]] | None:
    """The anchors in a cell, and the strides, that give as many lines."""
    counts = set(zip(lines, sizes, strict=True))
    for anchors in ANCHORS:
        for strides in LEVELS:
            cells = (sum(-(-size[0] // each) * -(-size[1] // each) for each in strides) for _, size in counts)
            if all(count == anchors * each for (count, _), each in zip(counts, cells, strict=True)):
                return anchors, strides
    return None


def _dense_format(box: Array, grid: tuple[int, tuple[int, ...]], sizes: list[Size]) -> BoxFormat | None:
    """Decoded boxes lie around their cells, and YOLOX's offsets stay within them."""
    anchors, strides = grid
    columns = np.concatenate([np.tile(grid_cells(sizes[0], (each,))[:, 0] * each, anchors) for each in strides])
    first = box[: len(columns)]
    if np.corrcoef(columns, first[:, 0])[0, 1] > 0.7:
        return _format_of(box)
    centres, logarithms = np.median(box[:, :2]), np.quantile(box[:, 2:], 0.99)
    return "grid" if anchors == 1 and -0.5 < centres < 1 and 0 < logarithms < 5 and not _is_bounded(box) else None


def _has_objectness(seen: _Seen, head: Head, bounded: int, anchors: int) -> bool:
    table = seen.values(head, _span(head.box.output, 4, bounded))
    is_untrained = np.median(table[:, 1:].max(1)) > max(UNTRAINED, 5 * np.median(table[:, 0]))
    # YOLOv6 keeps the column, and fills it with 1.
    return bool((not head.transposed and (anchors > 1 or is_untrained)) or table[:, 0].min() == 1)


def _keypoints(seen: _Seen, head: Head, extra: Columns) -> list[Columns]:
    """Their x, y and perhaps confidence, if the columns repeat those: each x and y lies near its box's centre."""
    if not 2 <= (width := seen.columns(head, extra)) <= MOST_KEYPOINT_COLUMNS:
        return []
    found = list(seen.lines(head.model_copy(update={"extras": (extra,)})))
    centres = np.concatenate([boxes.corners[:, :2] + boxes.corners[:, 2:] for boxes in found]) / 2
    table = np.concatenate([boxes.extras[0] for boxes in found]).astype(np.float64)
    for step in (step for step in (3, 2) if width % step == 0):
        points = table.reshape(len(table), width // step, step)[..., :2]
        if (np.nansum(np.square(points - centres[:, None]), 0) < np.nansum(np.square(points), 0) / 2).all():
            axes = enumerate((0, 1, None)[:step], extra.start)
            return [extra.model_copy(update={"start": start, "step": step, "axis": axis}) for start, axis in axes]
    return []


def _format_of(box: Array) -> BoxFormat:
    return "xyxy" if not len(box) or (box[:, 2:] >= box[:, :2]).all(1).mean() > 0.95 else "cxcywh"


def _is_relative(box: Array) -> bool:
    return bool(len(box) and np.quantile(box, 0.9) < 2)


def _is_bounded(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _is_score(values: Array) -> bool:
    """Lists are padded with 0 or -1."""
    return _is_bounded(values[values != -1])


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())
