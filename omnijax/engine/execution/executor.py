"""The executor is the engine's side of the device. It starts packs, and never waits for one."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float

from omnijax.engine.cache.results import Features
from omnijax.engine.execution.compiling import Steps, awaited, compile_ahead, in_background
from omnijax.engine.execution.flat import Flat, Integers
from omnijax.engine.execution.mailbox import Mailbox
from omnijax.engine.execution.memory import Memory, allocate, memory_shapes, pinned_sharding, to_devices
from omnijax.engine.execution.pictures import PictureEncoder, place_cells, place_pictures
from omnijax.engine.execution.programs import Fixed, Readout, continue_, run_block
from omnijax.engine.execution.readout import Pending, first_readout, follow_pass
from omnijax.engine.execution.row_head import RowHead, RowScorer
from omnijax.engine.execution.weights import Decoders, Weights
from omnijax.engine.planning.layout import Layout
from omnijax.engine.tuning import Tuning
from omnijax.errors import InferenceError
from omnijax.model.numerics import Numerics
from omnijax.model.vision import VisionTower
from pallas_kernels.tables import Table

T = TypeVar("T")


class Executor:
    """Threads may share it: a server warms up new programs while it runs others."""

    def __init__(
        self,
        decoders: Decoders,
        towers: Mapping[str | None, VisionTower],
        numerics: Numerics,
        tuning: Tuning,
        *,
        pages: int,
        slots: int,
        row_head: RowHead | None = None,
    ) -> None:
        self.decoders, self.numerics, self.tuning = decoders, numerics, tuning
        # Exact mode's loops over tiles would take minutes to compile for a whole model.
        self._largest_fixed = tuning.buckets[-1] if tuning.one_program and not numerics.tiled else -1
        """A pack of up to this bucket has its layers compiled in. Any other runs block by block."""
        layers, block = len(decoders.config.layer_types), decoders.config.block_size
        self._block_starts = tuple(range(0, layers, block))
        self._cut_starts = tuple(sorted({0, *(int(share * layers / block) * block for share in tuning.cuts)}))
        # A joined matrix cannot be split by heads. In tiles, a join changes bits, and research may undo it.
        self._arranged = tuning.joins_weights and not (numerics.mesh or numerics.tiled)
        self.encoders = {
            adapter: PictureEncoder(tower, numerics, one_program=tuning.one_program, budget=tuning.buckets[-1])
            for adapter, tower in towers.items()
        }
        self._shapes = memory_shapes(decoders.config, numerics, pages=pages, slots=slots, lines=tuning.buckets[-1])
        self._memory: Memory | None = None
        """It is allocated by the first pack, so that a model which is only trained or saved has none."""
        self.scorer = None if row_head is None else RowScorer(row_head, numerics, pages=pages, lines=self._shapes.lines)
        self._compiled: set[tuple[str | None, int]] = set()
        self._mailbox = None if numerics.mesh else Mailbox()
        self._lock = threading.Lock()
        self.lost_store = False
        """A failed pass has taken the store with it. No pack runs until the engine has reset this."""

    def weights(self, adapter: str | None, bucket: int = 0) -> Weights:
        starts = self._cut_starts if bucket <= self._largest_fixed else self._block_starts
        merge, kernels = not self.numerics.exact, self.numerics.kernels
        return self.decoders.weights(adapter, starts, arranged=self._arranged, merge=merge, kernels=kernels)

    def launch(self, adapter: str | None, layout: Layout, features: Sequence[Features]) -> Pending:
        """`features` are those of `layout.pictures`."""
        bucket = len(layout.pack.tokens)
        if bucket <= self._largest_fixed and (adapter, bucket) not in self._compiled:
            # Left to the launch, the pass's calls would compile one after another.
            self.compile(adapter, layout)
        return self._launch(self.weights(adapter, bucket), layout, features)

    def launch_in_steps(self, adapter: str | None, layout: Layout, features: Sequence[Features]) -> Steps[Pending]:
        """Run a pack that is larger than the usual ones. Between its blocks, other packs may use the store."""
        if len(layout.pack.tokens) <= len(self._shapes.lines):
            return self.launch(adapter, layout, features)
        yield from awaited(in_background(self.compile, adapter, layout))
        numerics, weights = self.numerics, self.weights(adapter, len(layout.pack.tokens))
        readout, integers = self._integers(layout)
        pack, lines = to_devices(integers, numerics), self._own_lines(len(layout.pack.tokens))
        lines = place_pictures(lines, layout.pictures, features)

        def run(block: Flat, start: int, lines: Array, memory: Memory) -> tuple[Array, Array]:
            operands = block, weights.ends, memory._replace(lines=lines), pack, start, self.decoders.config, numerics
            numbers, (store, lines) = jax.block_until_ready(run_block(*operands))
            self._memory = memory._replace(store=store)
            return numbers, lines

        for start, block in zip(weights.starts, weights.blocks, strict=True):
            yield None
            numbers, lines = self._donate(partial(run, block, start, lines))
        return self._donate(lambda _: self._follow_pass(weights, layout, readout, numbers, lines))

    def discard_store(self) -> None:
        """An error that shows only when a pack is collected has spoilt all that the pack wrote to."""
        with self._lock:
            self._memory, self.lost_store = None, True

    def compile(self, adapter: str | None, layout: Layout) -> None:
        """Compile for packs of this size while other packs go on. It runs nothing."""
        bucket = len(layout.pack.tokens)
        weights = self.weights(adapter, bucket)
        _, integers = self._integers(layout)
        memory = self._shapes._replace(lines=self._lines_for(bucket))
        sent = to_devices(integers, self.numerics)
        programs: Iterable[tuple[Flat, Integers, Fixed | int]] = [(block, sent, 0) for block in weights.kinds]
        if bucket <= self._largest_fixed:
            first = jax.device_put(integers, pinned_sharding()) if self._mailbox else integers
            programs = zip(weights.blocks, chain([first], repeat(sent)), map(Fixed, weights.starts), strict=False)
        common = self.decoders.config, self.numerics
        calls = [(run_block, block, weights.ends, memory, *given, *common) for block, *given in programs]
        with ThreadPoolExecutor(len(calls), "omnijax-compile-call") as threads:
            list(threads.map(lambda call: compile_ahead(*call), calls))
        self._compiled.add((adapter, bucket))

    def rehearse(self, adapter: str | None, layout: Layout) -> None:
        """Run a pack that keeps nothing through each of its programs, and wait for it."""
        weights = self.weights(adapter, len(layout.pack.tokens))
        blocks = weights.blocks if len(layout.pack.tokens) <= self._largest_fixed else weights.kinds
        self._launch(replace(weights, blocks=blocks), layout, ()).from_pass.block_until_ready()

    def compile_picture(self, adapter: str | None, bucket: int) -> None:
        features = self.encoders[adapter].compile(bucket)
        compile_ahead(place_cells, self._shapes.lines, features, np.zeros(3, np.int32))

    def _integers(self, layout: Layout) -> tuple[Readout, Integers]:
        readout = first_readout(layout.wants, len(layout.pack.tokens), self.numerics)
        return readout, Integers.of((layout.pack, readout))

    def _lines_for(self, bucket: int) -> jax.ShapeDtypeStruct:
        """Only a long bidirectional span needs more lines than the usual packs, and gets its own for one pass."""
        usual = self._shapes.lines
        return usual if bucket <= len(usual) else usual.update(shape=(bucket, usual.shape[1]))

    def _own_lines(self, bucket: int) -> Float[Array, "lines width"]:
        return to_devices(np.zeros(self._lines_for(bucket).shape, np.float32), self.numerics)

    def _donate(self, work: Callable[[Memory], T]) -> T:
        """Give the memory to work that puts its successor in `_memory`. If the work fails, the store is lost.

        This is no context manager, since an interrupt could leave one suspended with the lock in hand.
        """
        with self._lock:
            if self.lost_store:
                raise InferenceError("the device failed while it ran another pack")
            if self._memory is None and self.scorer:
                self.scorer.forget()
            memory = self._memory or allocate(self._shapes, self.numerics)
            try:
                return work(memory)
            except BaseException:
                self._memory, self.lost_store = None, True
                raise

    def _launch(self, weights: Weights, layout: Layout, features: Sequence[Features]) -> Pending:
        readout, integers = self._integers(layout)
        numerics, config, bucket = self.numerics, self.decoders.config, len(layout.pack.tokens)
        own_lines, fixed = bucket > len(self._shapes.lines), bucket <= self._largest_fixed

        def start(given: Memory) -> Pending:
            store, usual = given
            lines = place_pictures(self._own_lines(bucket) if own_lines else usual, layout.pictures, features)
            memory, buffer = Memory(store, lines), np.asarray(integers.buffer)

            def run(sent: Table) -> tuple[Array, Memory]:
                return continue_(weights, memory, replace(integers, buffer=sent), config, numerics, fixed=fixed)

            numbers, (store, lines) = self._mailbox.send(run, [buffer]) if fixed and self._mailbox else run(buffer)
            self._memory = Memory(store, usual if own_lines else lines)
            return self._follow_pass(weights, layout, readout, numbers, lines)

        return self._donate(start)

    def _follow_pass(self, weights: Weights, layout: Layout, readout: Readout, numbers: Array, lines: Array) -> Pending:
        table = weights.output_table
        pending = follow_pass(layout.wants, readout, numbers, lines, table, self.numerics, self.tuning)
        return replace(pending, scores=self.scorer.follow_pass(layout, lines, table)) if self.scorer else pending
