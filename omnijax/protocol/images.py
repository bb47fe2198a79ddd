"""Decode an image file into the pixels that a person would see."""

import io
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from omnijax.errors import RequestError
from omnijax.limits import Limits
from omnijax.protocol.request import FieldPath, RequestImage

ImageSource = Image.Image | bytes | bytearray | memoryview | Path
"""JSON cannot spell a `Path`, so only a Python caller can have a file opened."""

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_ASPECT_RATIO = 200
_callers_images = threading.Lock()
"""A caller's own PIL images may share a file, or be one object, so they are not decoded side by side."""


@dataclass(frozen=True)
class SentImage:
    source: ImageSource
    path: FieldPath
    placeholder: str | None = None


def open_images(images: Sequence[SentImage], limits: Limits) -> tuple[RequestImage, ...]:
    """Check from their headers that the images fit the limits. Only first frames are ever read."""
    if len(images) > limits.images:
        raise RequestError(f"{len(images):,} images are over {limits.describe('images')}", images[limits.images].path)
    opened, total_pixels = [], 0
    for sent in map(_in_memory, images):
        with _blaming(sent, limits):
            image = _open(sent)
        _check_size(image, sent.path, limits)
        total_pixels += image.width * image.height
        if total_pixels > limits.total_pixels:
            raise RequestError(f"the images have more pixels in all than {limits.describe('total_pixels')}", sent.path)
        decode = partial(_decode, sent, image.size, limits)
        opened.append(RequestImage(image.size, decode, sent.placeholder, sent.path, image.format))
    return tuple(opened)


def _decode(sent: SentImage, size: tuple[int, int], limits: Limits) -> Image.Image:
    with _blaming(sent, limits), _callers_images if isinstance(sent.source, Image.Image) else nullcontext():
        seen = _as_seen(_open(sent))
        if seen is sent.source:  # A family may change the result in place.
            seen = seen.copy()
    if sorted(seen.size) != sorted(size):
        raise RequestError("the image is damaged: its size is not the one in its header", sent.path)
    return seen


def _in_memory(sent: SentImage) -> SentImage:
    if not isinstance(sent.source, Path):
        return sent
    try:
        return replace(sent, source=sent.source.read_bytes())
    except OSError as error:
        raise RequestError(f"cannot read {sent.source}: {error.strerror}", sent.path) from None
    except ValueError as error:
        raise RequestError(f"cannot read {str(sent.source)!r}: {error}", sent.path) from None


@contextmanager
def _blaming(sent: SentImage, limits: Limits) -> Generator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"the image has too many pixels: see {limits.describe('pixels')}", sent.path) from None
    except UnidentifiedImageError:
        raise RequestError("this is not a PNG, JPEG, WebP, GIF or BMP file, or it is damaged", sent.path) from None
    except Exception as error:  # Pillow's decoders report damage as OSError, SyntaxError, struct.error and more.
        raise RequestError(f"the image is damaged or cut short: {error}", sent.path) from None


def _open(sent: SentImage) -> Image.Image:
    source = sent.source
    if isinstance(source, Image.Image):
        return source
    assert not isinstance(source, Path)
    if not source:
        raise RequestError("the image is empty", sent.path)
    return Image.open(io.BytesIO(source), formats=FORMATS)


def _check_size(image: Image.Image, path: FieldPath, limits: Limits) -> None:
    size = f"{image.width} × {image.height}"
    if image.width * image.height > limits.pixels:
        raise RequestError(f"the image has {size} pixels, over {limits.describe('pixels')}", path)
    if min(image.size) == 0:
        raise RequestError("the image is empty", path)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise RequestError(f"the image is {size}: its aspect ratio may be at most {MAX_ASPECT_RATIO}", path)


def _as_seen(image: Image.Image) -> Image.Image:
    image.load()
    orientation = _orientation(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    if image.mode == "RGB" and orientation == 1:
        return image
    seen = image.convert("RGB")
    seen.info = {}
    # Pillow gets only the orientation: it writes the other tags back after turning, and fails on damaged ones.
    seen.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(seen, in_place=True)
    return seen


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Viewers show a picture whose metadata is damaged, so we do too.
        return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit or float values to 8 bits. Pillow's own conversion would clip them at 255."""
    values = np.asarray(image)
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    grey = np.rint(np.nan_to_num(values.astype(np.float32) * (255 / white))).clip(0, 255).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
