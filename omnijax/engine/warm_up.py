"""Compile ahead, so that no request has to wait for it."""

import gc
import logging
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from omnijax.engine.engine import Engine
from omnijax.engine.execution.readout import SENT_WITH_PASS, TILE
from omnijax.engine.execution.row_head import HeadSize

logger = logging.getLogger(__name__)

BACKGROUND_BEGUN, BACKGROUND_ENDED = "compiling the finer buckets", "compiled the finer buckets"


class _Program(NamedTuple):
    bucket: int
    compile: Callable[[int], None]
    compiling: set[int]
    """These buckets of its kind must not be used yet."""
    first: bool

    def run(self) -> None:
        self.compile(self.bucket)
        self.compiling.discard(self.bucket)


class WarmUp:
    """It compiles every program that a pack or a picture of up to `tokens` can need, several at a time."""

    def __init__(self, engine: Engine, tokens: int, *, threads: int) -> None:
        self._engine = engine
        self._sizes = engine.buckets.up_to(tokens)
        self.largest = self._sizes[-1]
        # The devices of a mesh need one order of launches.
        self._threads = 1 if engine.executor.numerics.mesh else threads
        self._left: list[_Program] = []
        self._background: ThreadPoolExecutor | None = None
        self._pending: list[Future[None]] = []

    @property
    def finished(self) -> bool:
        return all(work.done() for work in self._pending)

    def run(self, *, leave_finer: bool = False) -> None:
        """With `leave_finer`, compile only the first buckets. The engine pads to those until the others are ready."""
        engine, programs = self._engine, self._programs()
        if leave_finer and self._threads > 1 and engine.tuning.first_buckets:
            self._left = [program for program in programs if not program.first]
        with _without_collecting(), ThreadPoolExecutor(self._threads) as threads:
            list(threads.map(_Program.run, [program for program in programs if program not in self._left]))
        self._compile_readout()
        engine.sizes.warmed = max(engine.sizes.warmed, self.largest)
        for program in self._left:
            program.compiling.add(program.bucket)

    def go_on_in_background(self) -> None:
        """Compile the finer buckets now, and leave those above the warmed ones until a job needs them."""
        engine = self._engine
        engine.sizes.defer_the_unwarmed()
        for encoder in engine.executor.encoders.values():
            encoder.quick_tokens = min(encoder.quick_tokens, engine.sizes.warmed)
        self._background = ThreadPoolExecutor(max(self._threads // 2, 1), "omnijax-compile")
        self._pending = [self._background.submit(_compile_and_use, program) for program in self._left]
        if self._left:
            logger.info(BACKGROUND_BEGUN)
            self._pending.append(self._background.submit(_announce_end, list(self._pending)))

    def stop(self) -> None:
        """Start no further compilation. Those under way cannot be interrupted."""
        if self._background:
            self._background.shutdown(wait=False, cancel_futures=True)

    def _programs(self) -> list[_Program]:
        """Packs, pictures and a row head's sizes take turns, smallest first."""
        engine, executor = self._engine, self._engine.executor
        usual = set(engine.buckets.usual[:-1]) - set(engine.tuning.first_buckets)
        first = {size for size in self._sizes if size not in usual} | {self.largest}
        packs = [_Program(size, self._compile_pack, engine.sizes.missing, size in first) for size in self._sizes]
        pictures = [
            _Program(
                size,
                partial(executor.compile_picture, key),
                encoder.compiling,
                # In exact mode a picture's bucket must never change.
                first=engine.buckets.exact or size in map(encoder.bucket, first),
            )
            for key, encoder in executor.encoders.items()
            for size in sorted({encoder.bucket(count) for count in range(1, self.largest + 1)})
        ]
        head_sizes = {HeadSize.fitting(size, 1).tokens for size in self._sizes} if executor.scorer else ()
        heads = [_Program(size, self._compile_head, set(), first=True) for size in sorted(head_sizes)]
        return list(filter(None, chain.from_iterable(zip_longest(packs, pictures, heads))))

    def _compile_head(self, tokens: int) -> None:
        self._engine.sizes.compile_head(HeadSize.fitting(tokens, 1))

    def _compile_pack(self, size: int) -> None:
        executor, layout = self._engine.executor, self._engine.sizes.empty_pack(size)
        for adapter in executor.decoders:
            executor.compile(adapter, layout)
            # A GPU records a program's command buffer in its second run.
            for _ in range(2 if executor.tuning.one_program else 1):
                executor.rehearse(adapter, layout)

    def _compile_readout(self) -> None:
        """A pack that wants more of everything than its pass gives runs each of the programs that follow a pass."""
        layout, many = (
            self._engine.sizes.empty_pack(self.largest),
            np.zeros(max(self.largest, TILE, SENT_WITH_PASS) + 1, np.int64),
        )
        wants = replace(layout.wants, sent=many[: SENT_WITH_PASS + 1], picks=many, normalised=many[:1])
        for adapter in self._engine.executor.decoders:
            self._engine.executor.rehearse(adapter, replace(layout, wants=wants))


def _compile_and_use(program: _Program) -> None:
    try:
        program.run()
    except Exception:
        logger.exception("the bucket of %d could not be compiled, so a larger one stands in for it", program.bucket)


def _announce_end(compilations: list[Future[None]]) -> None:
    wait(compilations)
    logger.info(BACKGROUND_ENDED)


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
