"""A Hugging Face `preprocessor_config.json`, as the recipe that gives the same pixels as transformers."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from calibrant.config.reading import ImageOptions, Side
from calibrant.data.formats.table import listed, quoted
from calibrant.data.prepare import image_recipe as sizes
from calibrant.data.prepare.companions import read_settings
from calibrant.data.prepare.image_processors import PROCESSORS, without_class
from calibrant.data.prepare.image_recipe import ImageRecipe, Padding, Size, Sizing
from calibrant.errors import InputError

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""In the order of Pillow's numbers."""
# From this size on, ConvNeXt's preprocessor resizes to a square and does not crop.
WARP_FROM = 384
CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
# These concern labels or bookkeeping, or wait for a switch that is checked by itself.
INERT_KEYS = frozenset((
    *CLASS_KEYS, "processor_class", "transformers_version", "format", "do_convert_annotations", "do_convert_rgb",
    "reduce_labels", "do_reduce_labels", "num_labels", "ignore_index", "return_segmentation_masks", "return_tensors",
    "data_format", "input_data_format", "device", "disable_grouping", "default_to_square", "image_seq_length",
    "crop_size", "pad_size", "image_mean", "image_std",
))  # fmt: skip
OLD_KEYS = {"do_flip_channels": "do_flip_channel_order", "pad_and_return_pixel_mask": "do_pad"}
_CLASS = re.compile(r"(\w+?)(?:ImageProcessor(?:Fast|Pil)?|FeatureExtractor)")
_ADVICE = (
    "Add --set reading.image.preprocessor=false and state the steps in reading.image (resize, crop, mean, std), "
    "or prepare the tensors with transformers in a module:function."
)


def read_preprocessor(path: Path) -> ImageRecipe:
    given = {key: value for key, value in read_settings(path).items() if value is not None}
    name = _class_of(path, given)
    processor = PROCESSORS[name] if name else without_class(given)
    settings = processor.defaults | given
    if unknown := [key for key in given if _is_unknown(key, settings, processor.defaults)]:
        raise InputError(f"{path} sets {listed(unknown)}, whose effect on the pixels is not known. {_ADVICE}")
    if settings.get("do_normalize") and settings["image_mean"] is None and settings["image_std"] is None:
        raise InputError(f"{path} normalizes images, but names neither a mean nor a class that has one. {_ADVICE}")
    try:
        geometry, sizing = _geometry(name, settings, is_square=processor.is_square)
        options = ImageOptions(**geometry, **_values(settings))
        return ImageRecipe(options, sizing, _padding(settings), drops_alpha=bool(name))
    except ValidationError as error:
        problem = ": ".join(map(str, (*error.errors()[0]["loc"][:1], error.errors()[0]["msg"])))
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        problem = f"{type(error).__name__}: {error}"
    raise InputError(f"{path} does not say how to prepare images in a known way ({problem}). Fix it. Or: {_ADVICE}")


def _class_of(path: Path, settings: dict[str, Any]) -> str:
    stated = next((str(settings[key]) for key in CLASS_KEYS if key in settings), "")
    found = _CLASS.fullmatch(stated)
    if stated and not (found and found[1] in PROCESSORS):
        raise InputError(f"{path} is for {quoted(stated)}, whose steps are not known. {_ADVICE}")
    return found[1] if found else ""


def _is_unknown(key: str, settings: dict[str, Any], defaults: dict[str, Any]) -> bool:
    if key in OLD_KEYS and OLD_KEYS[key] in defaults:
        # Versions of transformers differ in which of the two names they obey.
        return bool(settings[key]) != bool(settings[OLD_KEYS[key]])
    return not (key in defaults or key in INERT_KEYS or key.startswith("_") or settings[key] is False)


def _geometry(name: str, settings: dict[str, Any], *, is_square: bool) -> tuple[dict[str, Any], Sizing | None]:
    resample = settings["resample"]
    geometry = {
        "resample": FILTERS[resample] if isinstance(resample, int) else resample,
        "crop": _box(settings["crop_size"]) if settings.get("do_center_crop") else None,
    }
    size = settings["size"] if settings["do_resize"] else None
    if name == "GLPN" and settings["do_resize"]:
        return geometry, partial(sizes.down_to_multiple, multiple=_side(settings["size_divisor"]))
    if size is None:
        return geometry, None
    if isinstance(size, int) and not is_square:
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    stated = {key for key, side in size.items() if side} if isinstance(size, dict) else set()
    if stated == {"max_height", "max_width"}:
        return geometry, partial(sizes.inside, box=_box([size["max_height"], size["max_width"]]))
    if stated == {"longest_edge"} and not name:
        return geometry | {"resize": size["longest_edge"], "longest": size["longest_edge"]}, None
    if "shortest_edge" in stated:
        resize, sizing = _by_shorter_side(name, settings, _side(size["shortest_edge"]), size.get("longest_edge"))
        return geometry | resize, sizing
    geometry["resize"] = box = _box(size)
    if name != "DPT":
        return geometry, None
    multiple = _side(settings["ensure_multiple_of"])
    return geometry, partial(sizes.near, box=box, keeps_aspect=settings["keep_aspect_ratio"], multiple=multiple)


def _by_shorter_side(
    name: str, settings: dict[str, Any], shorter: int, longest: int | None
) -> tuple[dict[str, Any], Sizing | None]:
    share = settings.get("crop_pct")
    if share and shorter >= WARP_FROM:
        return {"resize": (shorter, shorter)}, None
    if share:
        return {"resize": int(shorter / share), "crop": shorter}, None
    if name == "Levit":
        return {"resize": int(256 / 224 * shorter)}, None
    is_detr = longest and name.endswith(("Detr", "Yolos"))
    sizing = partial(sizes.as_detr, shorter=shorter, longest=longest or 0, is_yolos=name == "Yolos")
    return {"resize": shorter, "longest": longest}, sizing if is_detr else None


def _padding(settings: dict[str, Any]) -> Padding | None:
    """Without a size, transformers pads to the largest of a batch. Here only rows of one shape share a batch."""
    if settings.get("do_pad") and settings.get("size_divisor"):
        return partial(sizes.pad_to_multiple, multiple=_side(settings["size_divisor"]))
    if settings.get("do_pad") and settings.get("pad_size"):
        return partial(sizes.pad_to_box, box=_box(settings["pad_size"]))
    return None


def _values(settings: dict[str, Any]) -> dict[str, Any]:
    """EfficientNet's offset and its second division are folded into the mean and the deviation."""
    given = {"mean": settings.get("image_mean") or 0, "std": settings.get("image_std") or 1}
    mean, std = (np.array(values, float) for values in (given.values() if settings.get("do_normalize") else (0, 1)))
    if settings.get("rescale_offset") and settings["do_rescale"]:
        mean = mean + 1
    if settings.get("include_top"):
        std = std * given["std"]
    values = {
        "scale": settings["rescale_factor"] if settings["do_rescale"] else 1,
        "channels": "bgr" if settings.get("do_flip_channel_order") else None,
    }
    return values | {"mean": mean.tolist(), "std": std.tolist()}


def _box(size: Any) -> Size:
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else np.broadcast_to(size, 2).tolist()
    return _side(height), _side(width)


def _side(length: object) -> int:
    return int(TypeAdapter(Side).validate_python(length))
