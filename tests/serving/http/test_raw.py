import json

import pytest
from PIL import Image

from omnijax.limits import Limits
from omnijax.protocol import parse_request
from omnijax.protocol.request import Dialect
from serving.http.preparing import LOOP_BYTES, ORDINARY_BYTES, ORDINARY_OPTIONS
from serving.http.raw import TEXT_BYTES, is_quick, looks_quick
from tests.families.asking import data_url, jpeg_url, noise, png
from tests.serving.hosting import body

LARGE = noise(200, 200)
MANY = {str(n): {"type": "choice", "criteria": dict.fromkeys(map(str, range(200)))} for n in range(3)}


@pytest.mark.parametrize(
    ("data", "quick"),
    [
        (b" " * TEXT_BYTES, True),
        (b" " * (TEXT_BYTES + 1), False),
        (json.dumps(body(images=[data_url(LARGE)])).encode(), True),
        (b"--boundary\r\n" + png(LARGE), True),
        (json.dumps(body(images=[jpeg_url(noise(400, 300))])).encode(), False),
        (png(LARGE).ljust(ORDINARY_BYTES + 1), False),
    ],
    ids=["text", "long text", "png", "multipart png", "jpeg", "long png"],
)
def test_a_body_over_the_size_for_text_crosses_only_if_it_seems_to_hold_a_png(data, quick):
    assert looks_quick(bytearray(data), alone=True) == quick


@pytest.mark.parametrize(
    ("fields", "quick"),
    [
        ({}, True),
        ({"images": [data_url(Image.new("RGB", (1920, 1080)))]}, True),
        ({"images": [data_url(Image.new("RGB", (2560, 1440)))]}, False),
        ({"images": [data_url(noise())] * 2}, False),
        ({"images": [jpeg_url(noise()).replace("image/jpeg", "image/png")]}, False),
        ({"questions": MANY}, False),
        ({"questions": MANY, "images": [data_url(noise())]}, False),
    ],
    ids=["text", "screenshot", "larger screenshot", "two", "jpeg called png", "options", "options and png"],
)
def test_an_idle_engine_prepares_only_text_with_few_options_and_one_modest_png(fields, quick):
    request = parse_request(body(**fields), Dialect(sees_images=True), Limits())

    assert sum(len(question["criteria"]) for question in MANY.values()) > ORDINARY_OPTIONS
    assert is_quick(1000, request, alone=True) == quick


@pytest.mark.parametrize(
    ("size", "fields", "quick"),
    [
        (LOOP_BYTES, {}, True),
        (LOOP_BYTES + 1, {}, False),
        (1000, {"questions": {"q": MANY["0"]}}, False),
        (1000, {"images": [data_url(noise())]}, False),
    ],
    ids=["short text", "text", "options", "png"],
)
def test_a_busy_engine_prepares_only_short_text_with_few_options(size, fields, quick):
    request = parse_request(body(**fields), Dialect(sees_images=True), Limits())

    assert is_quick(size, request, alone=True)
    assert (looks_quick(bytes(size), alone=False) and is_quick(size, request, alone=False)) == quick
