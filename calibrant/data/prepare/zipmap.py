"""The class names that a scikit-learn model carries in its ZipMap."""

import onnx_ir as ir

from calibrant.config.reading import ReadOptions


def with_zipped_classes(options: ReadOptions, model: ir.Model) -> ReadOptions:
    """The job's own names come first. ONNX Runtime gives a map's scores in the order of their keys."""
    maps = [node.attributes for node in model.graph if node.op_type == "ZipMap"]
    if options.classes or len(maps) != 1:
        return options
    numbers = sorted(maps[0].get_ints("classlabels_int64s", []))
    if numbers and numbers == list(range(len(numbers))):
        return options
    names = tuple(map(str, numbers)) or tuple(sorted(maps[0].get_strings("classlabels_strings", [])))
    return options.model_copy(update={"classes": names})
