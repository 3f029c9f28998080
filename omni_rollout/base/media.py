"""Images, from the forms that they arrive in as upright 8-bit RGB, and from a model's pixels."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from omni_rollout.base.errors import InputError

MAX_PIXELS = 50_000_000
MAX_ASPECT = 20


def read_images(image_data: Any, field: str = "image_data") -> list[Image.Image]:
    """One image, a list of them, or a stacked array."""
    if image_data is None:
        return []
    several = isinstance(image_data, list | tuple) or getattr(image_data, "ndim", 0) == 4
    return [read_image(item, f"{field}[{index}]") for index, item in enumerate(image_data if several else [image_data])]


def read_image(source: Any, field: str) -> Image.Image:
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            source = Image.open(io.BytesIO(source))
        elif hasattr(source, "shape"):
            source = _from_array(source, field)
        elif not isinstance(source, Image.Image):
            raise InputError(f"must be a PIL image, array, tensor or encoded bytes, not {type(source).__name__}", field)
        # Checked before any pixel is decoded.
        width, height = source.size
        if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
            raise InputError(f"{width}x{height} is outside the limits of {MAX_PIXELS} pixels and {MAX_ASPECT}:1", field)
        return _to_rgb(ImageOps.exif_transpose(source))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot be read as an image: {error}", field) from None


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


def _from_array(source: Any, field: str) -> Image.Image:
    is_tensor = hasattr(source, "detach")
    if is_tensor:
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    array = np.asarray(source)
    # Where both ends could be channels, tensors are channels-first by custom and arrays channels-last.
    if array.ndim == 3 and array.shape[0] <= 4 and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] > 4):
        raise InputError(f"shape {tuple(source.shape)} is not HW, HWC or CHW", field)
    if array.dtype != np.uint8:
        white = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
        if not (array.min() >= 0 and array.max() <= white):
            raise InputError(f"{array.dtype} pixels must lie in [0, {white}]", field)
        array = np.rint(array * (255 / white)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip 16-bit grey to white.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
