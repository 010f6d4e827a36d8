"""An image as the tensor that a model takes."""

import io
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pi_heif import register_heif_opener
from PIL import Image, ImageOps, UnidentifiedImageError

from calibrant.arrays import Array
from calibrant.config.reading import ImageOptions
from calibrant.data.formats.table import CellError
from calibrant.data.prepare.image_recipe import ImageRecipe, Placement, Size, by_shorter_side, fitted
from calibrant.data.prepare.input_roles import describe
from calibrant.data.prepare.preprocessor_config import read_preprocessor
from calibrant.data.stored import PixelScale
from calibrant.errors import InputError
from calibrant.graph.signature import Port

MAX_PIXELS = 1 << 27
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
PIXEL_MASK = "pixel_mask"
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Of an axis of this size being the channels.
_LIKELIHOOD: dict[object, int] = {3: 3, 1: 2, 4: 1}

RANGE_SETTINGS, SIZE_SETTINGS = ("scale", "mean", "std"), ("resize", "longest", "crop")
RANGE_ADVICE = (
    "--set reading.image.scale=1 for 0 to 255; --set reading.image.std=1 for 0 to 1; "
    "--set reading.image.mean=0.5 --set reading.image.std=0.5 for -1 to 1."
)

register_heif_opener()


class Picture(NamedTuple):
    values: Array
    pixels: Array
    scale: PixelScale | None
    """What makes the values of the pixels, if anything does."""
    placement: Placement


class ImagePreparer:
    def __init__(self, port: Port, options: ImageOptions, preprocessor: Path | None) -> None:
        self._port = port
        self._recipe = _settle(port, options, preprocessor)
        self._options = options = self._recipe.options
        shape = port.shape or (None,) * 4
        # Without a channel axis, [batch, height, width] is grey.
        self._is_flat = len(shape) == 3 and shape[0] not in MODES and shape[2] not in MODES
        axes = (1, *shape[1:]) if self._is_flat else shape[-3:]
        first, last = (_LIKELIHOOD.get(axis, 0) for axis in (axes[0], axes[2]))
        layout = options.layout or ("nhwc" if last > first else "nchw")
        self._channels_last = layout == "nhwc" and not self._is_flat
        channels, *sides = (axes[2], *axes[:2]) if self._channels_last else axes
        self._channels = channels if isinstance(channels, int) else 3
        if self._channels not in MODES:
            raise InputError(
                f"The data is images, but the model takes {describe(port)}: no axis is for 1, 3 or 4 colours. "
                "Check reading.image.layout, or prepare the tensors in a module:function."
            )
        self._height, self._width = (side if isinstance(side, int) else None for side in sides)
        if options.letterbox and (options.crop or options.longest):
            raise InputError(
                "reading.image.letterbox keeps the whole image, so it cannot go with a crop or with `longest`. "
                "Give the size in reading.image.resize."
            )
        for name in ("mean", "std"):
            if (count := np.size(getattr(options, name))) not in (1, self._channels):
                raise InputError(
                    f"The images' {name} has {count} numbers, but the model takes {describe(port)}. "
                    f"Set reading.image.{name} to one number for each channel."
                )

    def prepare(self, cell: Any) -> Array:
        return self.read(cell).values

    def read(self, cell: Any) -> Picture:
        image = _decode(cell, MODES[self._channels], drops_alpha=self._recipe.drops_alpha)
        image, placement = self._placed(image)
        pixels = np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
        if self._options.channels == "bgr" and self._channels > 1:
            pixels = pixels[[2, 1, 0, 3][: self._channels]]
        values, is_float = pixel_scale(self._options, -3).values(pixels), np.dtype(self._port.dtype).kind == "f"
        values = self._laid_out(self._padded(values if is_float else values.round()))
        if self._recipe.padding or not is_float:
            # No pixel stands for a 0 that comes after normalizing.
            return Picture(values, pixels, None, placement)
        scale = pixel_scale(self._options, -1 if self._channels_last else -3)
        return Picture(values, self._laid_out(pixels), scale, placement)

    def mask(self, picture: Picture, port: Port) -> Array:
        """1 on the image and 0 on its padding. A model that fixes the mask's size gets it resampled."""
        real: Array = self._padded(np.ones((1, *picture.placement.whole), np.uint8))[0]
        for axis, side in enumerate((port.shape or ())[-2:]):
            if isinstance(side, int):
                real = real.take(np.arange(side) * real.shape[axis] // side, axis)
        return real

    def _laid_out(self, values: Array) -> Array:
        fixed = (self._height or values.shape[1], self._width or values.shape[2])
        if self._recipe.sizing and values.shape[1:] != fixed:
            raise CellError(
                f"its preprocessor makes it {list(values.shape[1:])}, but the model takes {describe(self._port)}. "
                f"To stretch it, add --set 'reading.image.resize={list(fixed)}'"
            )
        return values[0] if self._is_flat else values.transpose(1, 2, 0) if self._channels_last else values

    def _padded(self, values: Array) -> Array:
        if self._recipe.padding is None:
            return values
        rows, columns = self._recipe.padding((values.shape[1], values.shape[2]))
        if min(*rows, *columns) < 0:
            raise CellError("it is larger than the size that it is padded to. Set a smaller reading.image.resize")
        return np.pad(values, ((0, 0), rows, columns))

    def _placed(self, image: Image.Image) -> tuple[Image.Image, Placement]:
        """Resized, and then cropped or letterboxed."""
        options, given = self._options, (image.height, image.width)
        if options.letterbox:
            box = options.resize if isinstance(options.resize, tuple) else (options.resize, options.resize)
            box = self._height or box[0], self._width or box[1]
            size = fitted(given, box=box, rounding=round if options.letterbox == "centre" else int)
            whole = self._in_multiples((box[0] or size[0], box[1] or size[1]), math.ceil)
        else:
            size = self._new_size(given)
            size = size if options.crop else self._in_multiples(size, round)
            whole = self._crop_size(size)
        size = max(1, size[0]), max(1, size[1])
        if (count := max(math.prod(size), math.prod(whole))) > MAX_PIXELS:
            raise CellError(f"resized, it would have {count:,} pixels, and the limit is {MAX_PIXELS:,}")
        image = image.resize(size[::-1], Image.Resampling[(options.resample or "bilinear").upper()])
        if not options.letterbox:
            top, left = (size[0] - whole[0]) // 2, (size[1] - whole[1]) // 2
            placement = Placement(given, size, (-top, -left), whole)
            return image.crop((left, top, left + whole[1], top + whole[0])), placement
        top, left = ((whole[axis] - size[axis]) // 2 * (options.letterbox == "centre") for axis in (0, 1))
        canvas = Image.new(image.mode, whole[::-1], (*[options.fill] * 3, 255)[: self._channels])
        canvas.paste(image, (left, top))
        return canvas, Placement(given, size, (top, left), whole)

    def _in_multiples(self, size: Size, rounding: Callable[[float], int]) -> Size:
        step = self._options.multiple_of or 1
        height, width = (max(1, rounding(side / step)) * step for side in size)
        return max(1, size[0]) if self._height else height, max(1, size[1]) if self._width else width

    def _new_size(self, size: Size) -> Size:
        options = self._options
        if self._recipe.sizing:
            return self._recipe.sizing(size)
        if isinstance(options.resize, tuple):
            return options.resize
        if options.resize:
            return by_shorter_side(size, shorter=options.resize, longest=options.longest)
        if options.crop or self._recipe.padding:
            return size
        # A free side follows the fixed one.
        ratio = self._height / size[0] if self._height else (self._width or size[1]) / size[1]
        return self._height or round(size[0] * ratio), self._width or round(size[1] * ratio)

    def _crop_size(self, size: Size) -> Size:
        crop = self._options.crop
        if crop is None and isinstance(self._options.resize, int) and not self._recipe.sizing:
            return min(self._height or size[0], size[0]), min(self._width or size[1], size[1])
        return crop if isinstance(crop, tuple) else (crop, crop) if crop else size


def pixel_scale(options: ImageOptions, channel_axis: int) -> PixelScale:
    """Pixels are scaled to 0 to 1 where only a mean or a deviation is set."""
    is_normalized = options.mean is not None or options.std is not None
    mean, std = (tuple(np.ravel(each).tolist()) for each in (options.mean or 0, options.std or 1))
    scale = options.scale or (1 / 255 if is_normalized else 1)
    return PixelScale(divisor=1 / scale, mean=mean, std=std, channel_axis=channel_axis)


def takes_images(port: Port) -> bool:
    return port.shape is None or len(port.shape) in (3, 4)


def _settle(port: Port, options: ImageOptions, preprocessor: Path | None) -> ImageRecipe:
    """The job's settings over the preprocessor's. The range of the pixels is never guessed."""
    given = options.model_dump(exclude_none=True)
    if preprocessor:
        return read_preprocessor(preprocessor).overridden(options)
    if np.dtype(port.dtype).kind != "f":
        return ImageRecipe(options.model_copy(update={"scale": options.scale or 1}))
    if given.keys().isdisjoint(RANGE_SETTINGS):
        raise InputError(
            "The data is images, and no preprocessor_config.json beside the model says what range its pixels have. "
            f"Put one there, or say it: {RANGE_ADVICE}"
        )
    if options.scale is None and np.max(options.mean or 0) > 1:
        raise InputError(
            "reading.image.mean is above 1, but pixels are scaled to 0 to 1 before it is subtracted. "
            "Add --set reading.image.scale=1 if it is meant for pixels of 0 to 255."
        )
    return ImageRecipe(options)


def _decode(cell: Any, mode: str, *, drops_alpha: bool) -> Image.Image:
    """Upright, with 8 bits a channel. Unless its alpha is dropped, it is laid on white."""
    if isinstance(cell, Mapping):
        cell = cell.get("bytes")
    if cell is None:
        raise CellError("the cell is empty. The model takes an image")
    try:
        if isinstance(cell, Image.Image):
            return _in_mode(ImageOps.exif_transpose(cell), mode, drops_alpha)
        with Image.open(io.BytesIO(cell) if isinstance(cell, bytes) else cell, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise CellError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
            return _in_mode(ImageOps.exif_transpose(image), mode, drops_alpha)
    except UnidentifiedImageError:
        raise CellError("it is no image, or a damaged one. Remove it, or save it again") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise CellError(f"the image cannot be read ({str(error).strip()}). Remove it, or save it again") from None


def _in_mode(image: Image.Image, mode: str, drops_alpha: bool) -> Image.Image:
    if image.mode == "F":
        raise CellError("its pixels are floats of no known range. Save them as arrays")
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA" and not drops_alpha:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
