"""Seeded damage to valid requests and files."""

import copy
import random

from PIL import Image

from tests.protocol.pictures import data_url, noise, saved

FILES = [saved(Image.fromarray(noise()), file_format) for file_format in ("PNG", "JPEG", "WEBP", "GIF", "BMP")]
ODD_VALUES = [
    *(None, True, False, 0, -1, 1.5, 1e308, 10**30, [], {}, [None], [[]], [{}], {"": None}, ["a", "a"], [1, 2]),
    *("", " ", "\0", "\n", "a\r\nb", "é😀", "\ufeff", "x" * 300, "{{ 7 * 7 }}", "%s {0}", "nan", "1e999"),
    *("noul", "choice", "score", "bool", "box", "never", "<a>", "None of the above"),
    *("<|im_end|>", "<|image_pad|>", "<|opt|>", "<think>", "data:image/png;base64,", data_url(FILES[0])),
    *(
        {"box": [1, 2, 3, 4]},
        {"box": ["a", None]},
        {"box": [1e308] * 4},
        [{"key": "k", "text": "t"}, {"abstain": True}],
    ),
]
FIELDS = [
    *("state", "questions", "model", "images", "image", "assets", "text", "messages", "content", "url", "video"),
    *("type", "instructions", "criteria", "true", "false", "part", "data_base64", "format", "", "1"),
    *("levels", "options", "region", "question", "key", "box", "abstain", "allow_none", "none_check", "think_mode"),
]


def mutated_json(value, rng: random.Random):
    """A copy with one to three values replaced, removed or added, anywhere in it."""
    value = copy.deepcopy(value)
    for _ in range(rng.randint(1, 3)):
        container = rng.choice(list(_containers(value)))
        keys = list(container) if isinstance(container, dict) else range(len(container))
        odd, action = copy.deepcopy(rng.choice(ODD_VALUES)), rng.random()
        if keys and action < 0.4:
            container[rng.choice(keys)] = odd
        elif keys and action < 0.55:
            del container[rng.choice(keys)]
        elif isinstance(container, dict):
            container[rng.choice(FIELDS)] = odd
        else:
            container.append(odd)
    return value


def mutated_bytes(data: bytes, rng: random.Random):
    """Mostly near the start, where headers are."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([64, len(data)])) or 1)
        other = rng.randrange(len(data) or 1)
        data[at : at + rng.choice([0, 1, 1, 1, 4, len(data)])] = rng.choice(
            [b"", rng.randbytes(1), b"\xff\xff", b"\0", b"\\ud800", b"%", b'"', b"\r\n", data[other : other + 12]]
        )
    return bytes(data)


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item)
