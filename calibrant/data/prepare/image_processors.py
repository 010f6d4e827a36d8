"""The image processors of transformers that are known: the settings that each reads, and their defaults."""

from typing import Any, NamedTuple

BILINEAR, BICUBIC = 2, 3
_HALF = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_IMAGENET = _HALF | {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = _HALF | {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


class Processor(NamedTuple):
    defaults: dict[str, Any]
    is_square: bool
    """Whether a `size` of one number is both sides, and not the shorter one."""


def _processor(size: int | None, resample: int, values: dict[str, Any], *, is_square: bool, **own: Any) -> Processor:
    usual = {"do_resize": True, "size": size, "resample": resample, "do_rescale": True, "rescale_factor": 1 / 255}
    return Processor(usual | values | own, is_square)


def _crop(side: int, *, is_on: bool = True) -> dict[str, Any]:
    return {"do_center_crop": is_on, "crop_size": side}


_CLIP = _processor(224, BICUBIC, _OPENAI | _crop(224), is_square=False)
_MOBILENET = _processor(256, BILINEAR, _HALF | _crop(224), is_square=False)
_DETR = _processor(800, BILINEAR, _IMAGENET, is_square=False, max_size=1333, do_pad=True, pad_size=None)

# By the class's name, less ImageProcessor or FeatureExtractor. Where versions differ, the defaults are version 5's.
PROCESSORS = {
    "Beit": _processor(224, BICUBIC, _HALF | _crop(224, is_on=False), is_square=True),
    "Bit": _CLIP,
    "Blip": _processor(384, BICUBIC, _OPENAI, is_square=True),
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": _processor(384, BICUBIC, _HALF, is_square=False, crop_pct=0.875),
    "DeformableDetr": _DETR,
    "DeiT": _processor(256, BICUBIC, _HALF | _crop(224), is_square=True),
    "Detr": _DETR,
    "DPT": _processor(
        384, BICUBIC, _HALF, is_square=True, keep_aspect_ratio=False, ensure_multiple_of=1, do_pad=False, size_divisor=0
    ),
    "EfficientNet": _processor(
        346, BICUBIC, _HALF | _crop(289, is_on=False), is_square=True, rescale_offset=False, include_top=True
    ),
    "GLPN": _processor(None, BILINEAR, {}, is_square=False, size_divisor=32),
    "Levit": _processor(224, BICUBIC, _IMAGENET | _crop(224), is_square=False),
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _processor(224, BICUBIC, _crop(256), is_square=False, do_flip_channel_order=True),
    "Pvt": _processor(224, BICUBIC, _IMAGENET, is_square=True),
    "RTDetr": _processor(640, BILINEAR, _IMAGENET, is_square=True, do_normalize=False, do_pad=False, pad_size=None),
    "Segformer": _processor(512, BILINEAR, _IMAGENET, is_square=True),
    "Siglip": _processor(224, BICUBIC, _HALF, is_square=True),
    "ViT": _processor(224, BILINEAR, _HALF, is_square=True),
    "Yolos": _DETR,
}


def without_class(settings: dict[str, Any]) -> Processor:
    """For a file that names no class, which then says all that is done."""
    crops = settings.get("crop_size") is not None and settings.get("do_center_crop") is not False
    has_mean = settings.get("image_mean") is not None or settings.get("image_std") is not None
    own = dict.fromkeys(("image_mean", "image_std", "crop_pct", "max_size", "do_flip_channel_order"))
    is_square = not (crops or settings.get("crop_pct") or "max_size" in settings)
    return _processor(None, BILINEAR, own, is_square=is_square, do_center_crop=crops, do_normalize=has_mean)
