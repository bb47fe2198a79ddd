"""Choose the requests that the engine prepares itself, since sending their jobs would take longer.

No pack is launched meanwhile, so these must be quick to prepare whatever they hold, and more so if they are not alone.
"""

import math
from dataclasses import replace

from omnijax.protocol.request import Request
from serving.http.preparing import LOOP_BYTES, ORDINARY_BYTES, lane_for

TEXT_BYTES = 2**15
PIXELS = 2**21
"""This takes in a screenshot of 1920 × 1080."""
PNG_STARTS = (b"iVBORw0KGg", b"\x89PNG")
"""A PNG file starts so in base64, and in a multipart body."""


def looks_quick(data: bytes | bytearray, *, alone: bool) -> bool:
    """The server guesses from the bare body, so that few requests cross only to be declined."""
    if not alone:
        return len(data) <= LOOP_BYTES
    return len(data) <= TEXT_BYTES or (len(data) <= ORDINARY_BYTES and any(start in data for start in PNG_STARTS))


def is_quick(size: int, request: Request, *, alone: bool) -> bool:
    """A PNG's time follows its pixels, while a small JPEG file can ask for thousands of passes over them."""
    if not alone:
        return lane_for(size, request) == "loop"
    match request.images:
        case ():
            return lane_for(size, request) in ("loop", "ordinary")
        case (image,) if image.format == "PNG" and math.prod(image.size) <= PIXELS:
            return is_quick(size, replace(request, images=()), alone=True)
    return False
