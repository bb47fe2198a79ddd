"""Decode plain JSON values, and refuse those that cannot be written into a prompt."""

import codecs
import json
import math
import re
import reprlib
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from omnijax.errors import BodyTooLargeError, RequestError
from omnijax.limits import Limits
from omnijax.protocol.request import Dialect, FieldPath, Json

KINDS = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
UP_TO_A_VALUE = r'(?:[^",\[{]++|"(?:[^"\\]++|\\.)*+")*+[,\[{]'
"""This matches up to the next comma or opening bracket outside a string. It never backtracks."""
VALUES_A_MATCH = 2**14
"""A match holds the GIL throughout, so values are counted a few at a time."""
CHARACTERS_A_CHECK = 2**15
"""Encoding holds the GIL too, and makes a copy, so a long text is checked in pieces."""
HUGE_BYTES, GIVE_WAY_SECONDS = 2**23, 0.03
"""Parsing a huge body holds the GIL for long. A pause before it lets the small requests under way finish."""
BYTES_A_PIECE = 2**19
"""Decoding holds the GIL too, and three times as long, but it can be done in pieces."""
PLAIN_AS_THEY_ARE = (type(None), bool, int)


class Decoded(dict[str, Json]):
    """This object comes from `decode_json`, so its values are plain already."""


class _Pairs(list[tuple[str, Json]]):
    """A JSON object is decoded into this first, so that a repeated key can be refused."""


def decode_json(data: bytes | bytearray, limits: Limits) -> Json:
    """Key order, integers of any size and the difference between 1 and 1.0 are kept, because prompts spell them."""
    if len(data) > limits.body_bytes:
        raise BodyTooLargeError(f"the request has {len(data):,} bytes, over {limits.describe('body_bytes')}")
    text = _as_text(data)
    if not text or text.isspace():
        raise RequestError("the request is empty: expected a JSON object")
    if len(data) > HUGE_BYTES:
        time.sleep(GIVE_WAY_SECONDS)
    # Three bytes of JSON can cost sixty of memory, so count before decoding.
    if _has_more_values(text, limits.json_values):
        raise RequestError(f"the request has more JSON values than {limits.describe('json_values')}")
    try:
        value = json.loads(text, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        around = text[max(0, error.pos - 20) : error.pos + 20]
        where = f"line {error.lineno}, column {error.colno}, near {' '.join(around.split())!r}"
        raise RequestError(f"the request is not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
    except RecursionError:
        raise _too_deep(limits, ()) from None
    except ValueError:
        raise RequestError("the request holds an integer with too many digits: send it as a string") from None
    plain = plain_json(value, limits)
    return Decoded(plain) if isinstance(plain, dict) else plain


def plain_json(value: object, limits: Limits, path: FieldPath = ()) -> Json:
    """Return a copy of `value` that is made only of dict, list, str, int, finite float, bool and None."""
    try:
        return _plain(value, limits, path)
    except RecursionError:
        raise _too_deep(limits, path) from None


def check_content(value: Json, dialect: Dialect, path: FieldPath) -> Json:
    """The protocol's content is a string, an object or an array. Null stands for none."""
    if isinstance(value, str | dict | list | None) or dialect.any_json:
        return value
    raise wrong_kind("a string, an object or an array", value, path)


def wrong_kind(expected: str, value: object, path: FieldPath) -> RequestError:
    return RequestError(f"expected {expected}, got {KINDS.get(type(value), type(value).__name__)}", path)


def quoted(value: object) -> str:
    """Quote a caller's value, cut short enough for a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    return shortener.repr(value)


def _as_text(data: bytes | bytearray) -> str:
    decoder, pieces = codecs.getincrementaldecoder(json.detect_encoding(data))(), []
    for start in range(0, len(data), BYTES_A_PIECE):
        end = min(start + BYTES_A_PIECE, len(data))
        try:
            pieces.append(decoder.decode(data[start:end], final=end == len(data)))
        except UnicodeDecodeError as error:
            byte = end - len(error.object) + error.start
            raise RequestError(f"the request is not {error.encoding.upper()} text: see byte {byte}") from None
    return "".join(pieces)


def _has_more_values(text: str, most: int) -> bool:
    if len(text) <= most or sum(map(text.count, ",[{")) <= most:
        return False
    place = 0
    for counted in range(0, most + 1, VALUES_A_MATCH):
        values = re.compile(f"(?:{UP_TO_A_VALUE}){{{min(VALUES_A_MATCH, most + 1 - counted)}}}+", re.DOTALL)
        if not (found := values.match(text, place)):
            return False
        place = found.end()
    return True


def _plain(value: object, limits: Limits, path: FieldPath) -> Json:
    if isinstance(value, str):
        return _checked_text(value, path)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise RequestError(f"{value} is not a finite number: send it as a string, or null", path)
        return float(value)
    if not isinstance(value, (dict, list, tuple, Mapping)):
        return _plain(_from_library(value, path), limits, path)
    if len(path) >= limits.json_depth:
        raise _too_deep(limits, path[:4])
    if not isinstance(value, (dict, _Pairs, Mapping)):
        return [item if _is_plain(item) else _plain(item, limits, (*path, at)) for at, item in enumerate(value)]
    members = {}
    for key, item in value if isinstance(value, _Pairs) else value.items():
        name = key if type(key) is str and key.isascii() else plain_key(key, path)
        if name in members:
            raise RequestError(f"the key {quoted(name)} appears twice", path)
        members[name] = item if item is None or _is_plain(item) else _plain(item, limits, (*path, name))
    return members


def _is_plain(value: Any) -> bool:
    """Most values are plain already, and this costs far less than to follow their paths."""
    kind = type(value)
    return value.isascii() if kind is str else math.isfinite(value) if kind is float else kind in PLAIN_AS_THEY_ARE


def _from_library(value: Any, path: FieldPath) -> Json:
    """Take NumPy's values, and Pydantic's models, such as the questions of the official client."""
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.bool_ | np.integer | np.ndarray):
        return value.tolist()
    raise wrong_kind("a JSON value", value, path)


def plain_key(key: object, path: FieldPath) -> str:
    if isinstance(key, str):
        return _checked_text(key, path)
    if isinstance(key, int | np.integer):
        return json.dumps(key if isinstance(key, int) else key.item())
    raise wrong_kind("string keys", key, path)


def _checked_text(text: str, path: FieldPath) -> str:
    try:
        if not text.isascii():
            for start in range(0, len(text), CHARACTERS_A_CHECK):
                text[start : start + CHARACTERS_A_CHECK].encode("utf-16")
    except UnicodeEncodeError as error:
        half = f"\\u{ord(error.object[error.start]):04x}"
        raise RequestError(f"the text holds a lone surrogate, {half}: was a character cut in two?", path) from None
    return str.__str__(text)  # A subclass, such as an enum's member, may print as something else.


def _too_deep(limits: Limits, path: FieldPath) -> RequestError:
    return RequestError(f"the JSON is nested deeper than {limits.describe('json_depth')}", path)


def label_text(value: Json) -> str:
    """Spell a label, or the level that it may name, as text."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False).strip('"')
