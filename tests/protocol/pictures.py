"""Small image files for tests."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def saved(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def picture_file(file_format, colour, size=(64, 48)):
    return saved(Image.new("RGB", size, colour), file_format)


def noise(width=40, height=24, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def png_claiming(width, height):
    """A valid header over almost no pixels: decoding it would say "cut short", so another error came before that."""
    data = bytearray(picture_file("PNG", "red", (1, 1)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)
