"""The settings for reading that a model from Ultralytics carries in its metadata."""

import onnx_ir as ir

from calibrant.config.metrics import AUTO, find_metric
from calibrant.config.reading import ReadOptions
from calibrant.data.prepare.companions import Companions
from calibrant.data.prepare.images import RANGE_SETTINGS, SIZE_SETTINGS
from calibrant.detection.metadata import read_metadata
from calibrant.graph.scopes import is_op, walk
from calibrant.graph.signature import signature_of


def with_metadata(options: ReadOptions, model: ir.Model, companions: Companions, metric: str) -> ReadOptions:
    """The job's own settings come first, and so does a `preprocessor_config.json`."""
    if not (stated := read_metadata(model.metadata_props)):
        return options
    size: dict[str, object] = {}
    if stated.finds_boxes:
        # RT-DETR, whose attention samples its maps, is the one that is fed stretched images.
        is_stretched = any(is_op(node, "GridSample") for node in walk(model.graph))
        size = {"resize": stated.size, "letterbox": not is_stretched and "centre", "multiple_of": stated.stride}
    elif stated.task == "classify" and stated.size:
        size = {"resize": min(stated.size), "crop": stated.size}
    given, is_known = options.image.model_dump(exclude_none=True), bool(size) and not companions.preprocessor
    if not given.keys().isdisjoint(SIZE_SETTINGS):
        size = {name: value for name, value in size.items() if name not in SIZE_SETTINGS}
    if not given.keys().isdisjoint(("crop", "longest")):
        size.pop("letterbox", None)
    is_float = all("float" in port.dtype for port in signature_of(model).inputs)
    values = {"scale": 1 / 255} if is_float and given.keys().isdisjoint(RANGE_SETTINGS) else {}
    image = size | values | {"channels": "rgb"} | given if is_known else {}
    # Unasked, labels that are not among the names would become an error.
    classes = options.classes or (None if find_metric(metric)[1] is AUTO else stated.names)
    return options.model_copy(update={"image": options.image.model_copy(update=image), "classes": classes})
