"""An image as the tensor that a model takes."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pi_heif import register_heif_opener
from PIL import Image, ImageOps, UnidentifiedImageError

from calibrant.arrays import Array
from calibrant.config.reading import ImageOptions
from calibrant.data.formats.table import CellError
from calibrant.data.prepare.image_recipe import ImageRecipe, Size, by_shorter_side
from calibrant.data.prepare.input_roles import describe
from calibrant.data.prepare.preprocessor_config import read_preprocessor
from calibrant.errors import InputError
from calibrant.graph.signature import Port

MAX_PIXELS = 1 << 27
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
PIXEL_MASK = "pixel_mask"
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Of an axis of this size being the channels.
_LIKELIHOOD: dict[object, int] = {3: 3, 1: 2, 4: 1}

register_heif_opener()


class ImagePreparer:
    def __init__(self, port: Port, options: ImageOptions, preprocessor: Path | None) -> None:
        self._port = port
        self._recipe = _settle(port, options, preprocessor)
        self._options = options = self._recipe.options
        shape = port.shape or (None,) * 4
        # Without a channel axis, [batch, height, width] is grey.
        self._is_flat = len(shape) == 3 and MODES.keys().isdisjoint((shape[0], shape[2]))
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
        self._mean, self._std = self._by_channel("mean", 0.0), self._by_channel("std", 1.0)

    def prepare(self, cell: Any) -> Array:
        return self._laid_out(self._padded(self.normalized(self.pixels(cell))))

    def prepare_with_mask(self, cell: Any, mask: Port) -> tuple[Array, Array]:
        """The mask is 1 on the image and 0 on its padding. A model that fixes its size gets it resampled."""
        pixels = self.pixels(cell)
        real = self._padded(np.ones_like(pixels[:1]))[0]
        for axis, side in enumerate((mask.shape or ())[-2:]):
            if isinstance(side, int):
                real = real.take(np.arange(side) * real.shape[axis] // side, axis)
        return self._laid_out(self._padded(self.normalized(pixels))), real

    def _laid_out(self, values: Array) -> Array:
        fixed = (self._height or values.shape[1], self._width or values.shape[2])
        if self._recipe.sizing and values.shape[1:] != fixed:
            raise CellError(
                f"its preprocessor makes it {list(values.shape[1:])}, but the model takes {describe(self._port)}. "
                f"To stretch it, add --set 'reading.image.resize={list(fixed)}'"
            )
        return values[0] if self._is_flat else values.transpose(1, 2, 0) if self._channels_last else values

    def pixels(self, cell: Any) -> Array:
        """Resized and cropped, in 8 bits: [channels in the model's order, height, width]."""
        image = _decode(cell, MODES[self._channels], drops_alpha=self._recipe.drops_alpha)
        image = self._cropped(self._resized(image))
        pixels = np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
        is_bgr = self._options.channels == "bgr" and self._channels > 1
        return pixels[[2, 1, 0, 3][: self._channels]] if is_bgr else pixels

    def normalized(self, pixels: Array) -> Array:
        values = pixels.astype(np.float32, order="C")
        values /= np.float32(1 / (self._options.scale or 1))
        values -= self._mean
        values /= self._std
        return values if np.dtype(self._port.dtype).kind == "f" else values.round()

    def _padded(self, values: Array) -> Array:
        if self._recipe.padding is None:
            return values
        rows, columns = self._recipe.padding((values.shape[1], values.shape[2]))
        if min(*rows, *columns) < 0:
            raise CellError("it is larger than the size that it is padded to. Set a smaller reading.image.resize")
        return np.pad(values, ((0, 0), rows, columns))

    def _by_channel(self, name: str, default: float) -> Array:
        given = getattr(self._options, name)
        values = np.array(default if given is None else given, np.float32).reshape(-1, 1, 1)
        if len(values) not in (1, self._channels):
            raise InputError(
                f"The images' {name} has {len(values)} numbers, but the model takes {describe(self._port)}. "
                f"Set reading.image.{name} to one number for each channel."
            )
        return values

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

    def _resized(self, image: Image.Image) -> Image.Image:
        height, width = (max(1, side) for side in self._new_size((image.height, image.width)))
        if height * width > MAX_PIXELS:
            raise CellError(f"resized, it would have {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
        return image.resize((width, height), Image.Resampling[(self._options.resample or "bilinear").upper()])

    def _cropped(self, image: Image.Image) -> Image.Image:
        crop = self._options.crop
        if crop is None and isinstance(self._options.resize, int) and not self._recipe.sizing:
            crop = (min(self._height or image.height, image.height), min(self._width or image.width, image.width))
        if crop is None:
            return image
        height, width = crop if isinstance(crop, tuple) else (crop, crop)
        top, left = (image.height - height) // 2, (image.width - width) // 2
        return image.crop((left, top, left + width, top + height))


def takes_images(port: Port) -> bool:
    return port.shape is None or len(port.shape) in (3, 4)


def _settle(port: Port, options: ImageOptions, preprocessor: Path | None) -> ImageRecipe:
    """The job's settings over the preprocessor's. The range of the pixels is never guessed."""
    given = options.model_dump(exclude_none=True)
    if preprocessor:
        return read_preprocessor(preprocessor).overridden(options)
    if np.dtype(port.dtype).kind != "f":
        return ImageRecipe(options)
    if given.keys().isdisjoint(("scale", "mean", "std")):
        raise InputError(
            "The data is images, and no preprocessor_config.json beside the model says what range its pixels have. "
            "Put one there, or say it: --set reading.image.scale=1 for 0 to 255; --set reading.image.std=1 for 0 to 1; "
            "--set reading.image.mean=0.5 --set reading.image.std=0.5 for -1 to 1."
        )
    if options.scale is None and np.max(options.mean or 0) > 1:
        raise InputError(
            "reading.image.mean is above 1, but pixels are scaled to 0 to 1 before it is subtracted. "
            "Add --set reading.image.scale=1 if it is meant for pixels of 0 to 255."
        )
    return ImageRecipe(options.model_copy(update={"scale": options.scale or 1 / 255}))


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
