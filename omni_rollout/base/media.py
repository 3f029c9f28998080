"""Images, from the forms that they arrive in as upright 8-bit RGB, and from a model's pixels."""

import contextlib
import io
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from omni_rollout.base.errors import InputError

MAX_PIXELS = 50_000_000
MAX_TOTAL_PIXELS = 400_000_000
MAX_ASPECT = 20
MAX_ITEMS = 999
"""Of one kind in one request, as in vLLM."""


class UnreadImage:
    """Its size is known, and none of a file is decoded yet."""

    def __init__(self, source: Any, field: str) -> None:
        self.field, self.source = field, source
        with _reading(field):
            if isinstance(source, bytes | bytearray | memoryview):
                self.source = Image.open(io.BytesIO(source))
            if isinstance(self.source, Image.Image):
                self.width, self.height = self.source.size
            elif hasattr(source, "shape"):
                self.height, self.width, *_ = channels_last(source, field).shape
            else:
                kind = type(source).__name__
                raise InputError(f"must be a PIL image, array, tensor or encoded bytes, not {kind}", field)
        check_size(self.width, self.height, field)

    def read(self) -> Image.Image:
        with _reading(self.field):
            image = self.source if isinstance(self.source, Image.Image) else _from_array(self.source, self.field)
            # Pillow scales a PGM of any depth to 16 bits, and holds it in 32.
            is_deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
            if image.mode in ("I", "F") and not is_deep:
                message = (
                    f"has Pillow's mode {image.mode}, in which white has no fixed value; convert it to 8 or 16 bits"
                )
                raise InputError(message, self.field)
            return _to_rgb(ImageOps.exif_transpose(image), is_deep)


def open_images(image_data: Any, field: str = "image_data") -> Sequence[UnreadImage]:
    """One image, a list of them, or a stacked array."""
    if image_data is None:
        return []
    several = isinstance(image_data, list | tuple) or getattr(image_data, "ndim", 0) == 4
    check_count(sources := image_data if several else [image_data], field)
    images = [UnreadImage(source, f"{field}[{index}]") for index, source in enumerate(sources)]
    if (total := sum(image.width * image.height for image in images)) > MAX_TOTAL_PIXELS:
        raise InputError(f"has {total} pixels in all, and the limit is {MAX_TOTAL_PIXELS}", field)
    return images


def read_images(image_data: Any, field: str = "image_data") -> list[Image.Image]:
    return [image.read() for image in open_images(image_data, field)]


def read_image(source: Any, field: str) -> Image.Image:
    return UnreadImage(source, field).read()


def check_count(items: Sized, field: str) -> None:
    if len(items) > MAX_ITEMS:
        raise InputError(f"has {len(items)} items, and the limit is {MAX_ITEMS}", field)


def check_size(width: int, height: int, field: str) -> None:
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(f"{width}x{height} is outside the limits of {MAX_PIXELS} pixels and {MAX_ASPECT}:1", field)


def channels_last(source: Any, field: str) -> np.ndarray:
    """An array or a tensor as HW or HWC."""
    array = as_array(source)
    # Where both ends could be channels, tensors are channels-first by custom and arrays channels-last.
    if array.ndim == 3 and array.shape[0] <= 4 and (hasattr(source, "detach") or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] > 4):
        raise InputError(f"shape {tuple(source.shape)} is not HW, HWC or CHW", field)
    return array


def as_array(source: Any) -> np.ndarray:
    if hasattr(source, "detach"):
        return (source.float() if source.is_floating_point() else source).numpy(force=True)
    return np.asarray(source)


def to_uint8(pixels: Any) -> Any:
    """A tensor of floats in [0, 1], or one that is uint8 already."""
    return (pixels.float().clamp(0, 1) * 255).round().byte() if pixels.is_floating_point() else pixels


def to_image(pixels: Any) -> Image.Image:
    """From a CHW tensor."""
    return Image.fromarray(to_uint8(pixels).permute(1, 2, 0).squeeze(2).contiguous().cpu().numpy())


def png_bytes(image: Image.Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()


@contextlib.contextmanager
def _reading(field: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot be read as an image: {error}", field) from None


def _from_array(source: Any, field: str) -> Image.Image:
    array = channels_last(source, field)
    if array.dtype != np.uint8:
        white = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
        if not (array.min() >= 0 and array.max() <= white):
            raise InputError(f"{array.dtype} pixels must lie in [0, {white}]", field)
        array = np.rint(array * (255 / white)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_rgb(image: Image.Image, is_deep: bool) -> Image.Image:
    if is_deep:
        # Pillow would clip 16-bit grey to white.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
