"""A runner puts a loaded model to work: requests become rows, rows run in packs, and reads become responses."""

from collections.abc import Sequence
from functools import cached_property

from omnijax.calibration import Calibration, Fingerprint
from omnijax.decider import Decider
from omnijax.decision import Decision
from omnijax.engine.engine import Engine
from omnijax.engine.execution.row_head import RowHead
from omnijax.engine.jobs import Job
from omnijax.engine.warm_up import WarmUp
from omnijax.families.blueprint import Blueprint
from omnijax.loaded import LoadedModel
from omnijax.loading import load_model
from omnijax.protocol.answers import Response
from omnijax.runtime.allocator import keep_freed_memory, use_one_heap
from omnijax.runtime.compilation import compilations, make_room_for_programs, use_compilation_cache
from omnijax.runtime.cores import usable_cores
from omnijax.runtime.hardware import Hardware
from omnijax.saving import check_calibrations, fingerprint
from omnijax.settings import Settings
from omnijax.turns import Turns

COUNTERS = ("packs", "computed_tokens", "padding_tokens", "cache_hits", "cached_tokens")


class Runner:
    """Any thread may use `prepare`, `stream` and `turns`. Everything else belongs to one thread at a time."""

    def __init__(self, loaded: LoadedModel, settings: Settings, hardware: Hardware, cache_share: float = 1) -> None:
        self.loaded, self.settings, self.numerics = loaded, settings, hardware.numerics
        self.name, self.description, self.release_date = loaded.name, loaded.description, loaded.release_date
        self.hardware, self.limits = hardware, settings.limits
        self.calibration = settings.calibration if isinstance(settings.calibration, Calibration) else None
        check_calibrations(loaded, settings, lambda: self.fingerprint)
        self.calibrations = (*loaded.calibrations, *filter(None, [self.calibration]))
        cache_bytes = hardware.cache_bytes() if settings.cache_mb is None else settings.cache_mb * 2**20
        self.engine = Engine(
            loaded.decoders,
            loaded.towers,
            self.numerics,
            hardware.tuning,
            row_tokens=min(loaded.family.row_tokens, self.limits.row_tokens),
            reuse=settings.reuse,
            cache_bytes=int(cache_bytes * cache_share),
            row_head=head if isinstance(head := loaded.family.head, RowHead) else None,
        )
        self.decider = Decider(
            loaded, self.limits, self.calibrations, cut_step=self.engine.buckets.cut_step, orders=settings.orders
        )
        self.prepare = self.decider.prepare
        self._warming: WarmUp | None = None
        self._running: dict[Job, Decision] = {}
        self._compilations = compilations()
        self.turns = Turns(self)
        self.stream = self.turns.stream
        if hardware.platform == "cpu":
            keep_freed_memory()

    @classmethod
    def open(cls, settings: Settings) -> "Runner":
        return cls.open_several([settings])[0]

    @classmethod
    def open_several(cls, each: Sequence[Settings]) -> list["Runner"]:
        """The models divide the cache evenly, so that those of one shape also share their compiled programs."""
        use_compilation_cache()
        use_one_heap()
        models: list[LoadedModel] = []
        found: list[Hardware] = []
        for settings in each:

            def find_hardware(blueprint: Blueprint, settings: Settings = settings) -> None:
                """The kernel check must know the model, and must come before its weights claim the GPU."""
                found[len(models) :] = [Hardware.find(settings, blueprint.decoder, blueprint.vision)]

            beside = [model for model, own in zip(models, each, strict=False) if _placed(own) == _placed(settings)]
            models.append(
                load_model(
                    settings, lambda count: found[-1].weight_dtype(count), recognised=find_hardware, beside=beside
                )
            )
        return [cls(*parts, cache_share=1 / len(each)) for parts in zip(models, each, found, strict=True)]

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Taking it reads every weight, so that is done once, and only if it is needed."""
        return fingerprint(self.loaded, self.settings)

    @property
    def busy(self) -> bool:
        return self.engine.busy

    @property
    def gathering(self) -> bool:
        return self.engine.gathering

    @property
    def waiting(self) -> bool:
        return self.engine.waiting

    @property
    def compiling(self) -> bool:
        """Say whether a warm-up is still going on in the background."""
        return self.engine.sizes.compiling or bool(self._warming and not self._warming.finished)

    def add(self, decision: Decision) -> None:
        assert decision.work
        job = decision.work[1]
        self._running[job] = decision
        self.engine.add(job)

    def drop(self, decision: Decision) -> None:
        if decision.work and self._running.pop(decision.work[1], None):
            self.engine.drop(decision.work[1])
            self.engine.trim()

    def launch(self) -> bool:
        """Start a pack without waiting for it, if there is work and room in flight. Say whether it did."""
        make_room_for_programs()
        return self.engine.launch()

    def collect(self) -> list[Decision]:
        """Wait for the oldest pack, and return the decisions that ended."""
        return self._end_rounds(self.engine.collect())

    def step(self) -> list[Decision]:
        """Launch what there is room for, and collect."""
        make_room_for_programs()
        return self._end_rounds(self.engine.step())

    def _end_rounds(self, jobs: list[Job]) -> list[Decision]:
        decisions = [self._running.pop(job) for job in jobs]
        for decision in decisions:
            self.decider.end_round(decision)
            if decision.work:
                self.add(decision)
        self.engine.trim()
        return [decision for decision in decisions if decision.outcome is not None]

    def reset(self) -> None:
        """Drop all work and the cache, in whatever state an interrupt has left them."""
        self._running.clear()
        self.engine.reset()

    def decide(self, body: object) -> Response:
        return self._see_through(self.prepare(body))

    def warm_up(self, tokens: int | None = None, *, background: bool = False) -> int:
        """Compile for packs and pictures of up to `tokens`, answer a sample request, and give the largest pack.

        With `background`, finer buckets may still be compiling when it returns. Call `stop_compiling` before the end.
        """
        warming = WarmUp(self.engine, tokens or self.engine.buckets.budget, threads=usable_cores())
        warming.run(leave_finer=background)
        if sample := self.decider.sample():
            self._see_through(sample)
        self.engine.forget()
        if background:
            self._warming = warming
            warming.go_on_in_background()
        return warming.largest

    def stop_compiling(self) -> None:
        """Call it once no job is left. It starts no further compilation, but cannot interrupt one under way."""
        self.engine.sizes.stop_compiling()
        if self._warming:
            self._warming.stop()

    def counters(self) -> dict[str, int]:
        counts = {name: self.engine.counts[name] for name in COUNTERS}
        return counts | {"cache_bytes": self.engine.cache_bytes, "compilations": self._compilations.count}

    def _see_through(self, decision: Decision) -> Response:
        self.add(decision)
        while decision.outcome is None:
            self.step()
        return decision.result()


def _placed(settings: Settings) -> tuple[object, ...]:
    """These settings decide how weights lie on the devices, so models that share weights must agree on them."""
    return settings.dtype, settings.quantize, settings.tensor_parallel, settings.exact
