"""Keep track of which buckets have been compiled, so that a pack never waits for the compiler."""

from concurrent.futures import Future

from omnijax.engine.cache.prefixes import Reservation
from omnijax.engine.execution.compiling import in_background
from omnijax.engine.execution.executor import Executor
from omnijax.engine.execution.row_head import HeadSize
from omnijax.engine.planning.arrangement import Arrangement
from omnijax.engine.planning.buckets import Buckets
from omnijax.engine.planning.layout import Layout, lay_out


class Sizes:
    def __init__(self, buckets: Buckets, executor: Executor) -> None:
        self.buckets, self.executor = buckets, executor
        self.missing: set[int] = set()
        """Packs are padded or cut to other buckets, until these are compiled."""
        self.warmed = 0
        """This is the largest bucket of any warm-up so far. A larger one is compiled only once a job would fill it."""
        self._started: dict[int | HeadSize, Future[None]] = {}

    @property
    def usable(self) -> Buckets:
        return self.buckets.without(self.missing)

    @property
    def compiling(self) -> bool:
        return not all(future.done() for future in self._started.values())

    def empty_pack(self, bucket: int) -> Layout:
        return lay_out(Arrangement({}, Reservation(), self.executor.decoders.config, self.buckets), bucket)

    def defer_the_unwarmed(self) -> None:
        self.missing.update(size for size in self.buckets.usual if size > self.warmed and size not in self._started)

    def compile_later(self, size: int | HeadSize) -> Future[None]:
        """Start compiling a bucket, or a size of the row head, unless that has begun already."""
        if size not in self._started:
            self._started[size] = (
                in_background(self.compile_head, size)
                if isinstance(size, HeadSize)
                else in_background(self._compile, size)
            )
        return self._started[size]

    def stop_compiling(self) -> None:
        """Drop the sizes that still wait for their turn. A job that needs one later starts it again."""
        self._started = {size: future for size, future in self._started.items() if not future.cancel()}

    def compile_head(self, size: HeadSize) -> None:
        executor = self.executor
        assert executor.scorer
        executor.scorer.compile(size, executor.weights(next(iter(executor.decoders))).output_table)

    def _compile(self, bucket: int) -> None:
        for adapter in self.executor.decoders:
            self.executor.compile(adapter, self.empty_pack(bucket))
        self.missing.discard(bucket)
