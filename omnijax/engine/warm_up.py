"""Compiling ahead, so that no request has to wait for it."""

import gc
from collections.abc import Generator
from contextlib import contextmanager

import numpy as np

from omnijax.engine.cache import Reservation
from omnijax.engine.engine import Engine
from omnijax.engine.layout import Arrangement, lay_out


@contextmanager
def _without_collecting() -> Generator[None]:
    """Tracing makes many objects that last, and each full collection would walk them all again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@_without_collecting()
def compile_up_to(engine: Engine, tokens: int) -> int:
    """Every program that a pack or a picture of up to `tokens` can need. Returns the largest such pack."""
    device, sizes = engine.device, engine.buckets.up_to(tokens)
    nothing = Arrangement({}, Reservation(), engine.config, engine.buckets)
    for bucket in sizes:
        device.compile(lay_out(nothing, bucket).pack)
    line = np.zeros((1, engine.config.width), np.float32)
    for adapter in device.weights:
        device.pick(adapter, line, np.zeros(1, np.int32))
        device.normalisers(adapter, line)
    for encoder in device.encoders.values():
        for bucket in sorted({encoder.bucket(count) for count in range(1, sizes[-1] + 1)}):
            encoder.compile(bucket)
    return sizes[-1]
