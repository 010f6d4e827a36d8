"""An image's labelled boxes, in the pixels that the model is fed and with the model's class numbers."""

from collections.abc import Callable, Mapping

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import BOX_COLUMNS
from calibrant.data.formats.box_labels import LabelledBoxes
from calibrant.data.formats.numbers import as_numbers
from calibrant.data.formats.table import CellError, listed, quoted
from calibrant.data.prepare.image_recipe import Placement


class BoxReader:
    def __init__(self, number_of: Callable[[str], int | None], *, by_id: bool) -> None:
        """`number_of` gives the model's class of a name, if it has one."""
        self._number_of, self._by_id = number_of, by_id
        self._numbered: tuple[Mapping[int, str], dict[int, int]] = ({}, {})

    def read(self, cell: object, placement: Placement | None) -> Array:
        """Without a placement, the rows came as tensors, and the boxes are in their pixels already."""
        if isinstance(cell, LabelledBoxes):
            boxes = np.array([(*box[:4], self._class_of(box.number, cell.categories)) for box in cell.boxes], float)
            boxes = boxes.reshape(-1, BOX_COLUMNS)
            boxes[:, 4] = np.where([box.is_crowd for box in cell.boxes], -1 - boxes[:, 4], boxes[:, 4])
        else:
            boxes = as_numbers(cell).astype(float)
            if boxes.size and (boxes.shape[1:] != (BOX_COLUMNS,) or not np.isfinite(boxes).all()):
                raise CellError(f"the label is not a list of boxes, each {BOX_COLUMNS} finite numbers")
            boxes = boxes.reshape(-1, BOX_COLUMNS)
        if placement is None:
            return boxes
        boxes[:, :4] = placement.moved(boxes[:, :4], is_relative=isinstance(cell, LabelledBoxes) and cell.is_relative)
        # A crop may have cut a box away.
        kept: Array = boxes[(boxes[:, 2:4] > boxes[:, :2]).all(1)]
        return kept

    def _class_of(self, number: int, categories: Mapping[int, str]) -> int:
        if not categories or self._by_id:
            return number
        if self._numbered[0] is not categories:
            named = {key: found for key, name in categories.items() if (found := self._number_of(name)) is not None}
            self._numbered = categories, named or {key: at for at, key in enumerate(sorted(categories))}
        if number not in (numbers := self._numbered[1]):
            raise CellError(
                f"the model has no class {quoted(categories[number])}, though it has "
                f"{listed(categories[key] for key in numbers)}. List its classes, as the labels spell them, "
                "in reading.classes"
            )
        return numbers[number]
