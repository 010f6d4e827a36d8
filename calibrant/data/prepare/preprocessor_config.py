"""A Hugging Face `preprocessor_config.json`, as image settings."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from calibrant.config.reading import ImageOptions
from calibrant.data.prepare.companions import read_settings
from calibrant.errors import InputError

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""In the order of Pillow's numbers."""
# From this size on, ConvNeXt's preprocessor resizes to a square and does not crop.
WARP_FROM = 384


def read_preprocessor(path: Path) -> ImageOptions:
    settings = read_settings(path)
    try:
        return ImageOptions(**_sizes(settings), **_values(settings))
    except ValidationError as error:
        problem = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        problem = f"{type(error).__name__}: {error}"
    raise InputError(f"{path} does not say how to prepare images in a known way ({problem}). Fix it.")


def _sizes(settings: dict[str, Any]) -> dict[str, Any]:
    size = settings.get("size") if settings.get("do_resize", True) else None
    crop = _size(settings.get("crop_size")) if settings.get("do_center_crop", True) else None
    resize, share = _size(size), settings.get("crop_pct")
    if share and isinstance(resize, int):
        return {"resize": int(resize / share), "crop": resize} if resize < WARP_FROM else {"resize": (resize, resize)}
    # In older files a bare number is the shorter side before a crop or under a longest side, and else a square.
    if isinstance(size, int) and crop is None and "max_size" not in settings:
        resize = (size, size)
    longest = size.get("longest_edge") if isinstance(size, dict) else settings.get("max_size")
    return {"resize": resize, "crop": crop, "longest": longest}


def _size(size: Any) -> Any:
    if not isinstance(size, dict):
        return size
    if size.get("height"):
        return size["height"], size["width"]
    return size.get("shortest_edge") or size["longest_edge"]


def _values(settings: dict[str, Any]) -> dict[str, Any]:
    normalized, resample = settings.get("do_normalize", True), settings.get("resample")
    return {
        "resample": FILTERS[resample] if isinstance(resample, int) else resample,
        "scale": settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1,
        "mean": settings.get("image_mean") if normalized else None,
        "std": settings.get("image_std") if normalized else None,
        "channels": "bgr" if settings.get("do_flip_channel_order") else None,
    }
