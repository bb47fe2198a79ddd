"""A fleet is the server's models at work. Each has an engine of its own, and they take turns on the device."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from omnijax.settings import Settings

if TYPE_CHECKING:
    from omnijax.runner import Decision, Runner


class Fleet:
    def __init__(self, runners: Sequence["Runner"]) -> None:
        self.runners = tuple(runners)
        self.named = {runner.decider.name: runner for runner in runners}
        self._order = deque(runners)

    @classmethod
    def open(cls, settings: Settings, added: Mapping[str, Settings]) -> "Fleet":
        from omnijax.runner import Runner

        runners = Runner.open_several([settings, *added.values()])
        for name, runner in zip(added, runners[1:], strict=True):
            runner.decider.name = name
        return cls(runners)

    @property
    def busy(self) -> bool:
        return any(runner.busy for runner in self.runners)

    @property
    def gathering(self) -> bool:
        return self.busy and all(runner.gathering for runner in self.runners if runner.busy)

    @property
    def waiting(self) -> bool:
        """Say whether no model has anything to do until a request comes or a pack ends."""
        return all(runner.waiting for runner in self.runners if runner.busy)

    @property
    def compiling(self) -> bool:
        return any(runner.compiling for runner in self.runners)

    def advance(self) -> list["Decision"] | None:
        """Launch a pack of the model whose turn it is. If it has none, collect, give what has ended, and move on."""
        for _ in self.runners:
            if (runner := self._order[0]).busy and runner.launch():
                return None
            self._order.rotate(-1)
            if runner.busy:
                return runner.collect()
        return None

    def counters(self) -> dict[str, int]:
        first, *others = (runner.counters() for runner in self.runners)
        total = Counter(first)
        for counters in others:
            total.update(counters | {"compilations": 0})  # The whole process has one count of those.
        return dict(total)
