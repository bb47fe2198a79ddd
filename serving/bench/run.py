"""Run the cases of `omnijax bench`."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from omnijax.runner import Runner
from serving.bench.contenders import Ask, ask_in_process, contenders
from serving.bench.loopback import connected, serving
from serving.bench.results import IN_PROCESS, Timing
from serving.bench.timing import Schedule, time_case, warm_up

Case = tuple[str, int, bool]
"""A case is the way in, the state's length, and whether the questions are all the same."""


def list_cases(vias: Sequence[str], lengths: Sequence[int], questions: int) -> list[Case]:
    """Repeated questions are timed on the shortest state only."""
    kinds = [(length, False) for length in sorted(set(lengths))] + [(min(lengths), True)] * (questions > 1)
    return [(via, *kind) for via in vias for kind in kinds]


def states_for(runner: Runner, schedule: Schedule) -> tuple[int, ...]:
    """Give the lengths of state that fill the workload's requests up to their lengths, with one word at least."""
    work = runner.prepare(schedule.body(np.random.default_rng(0), 1)).work
    assert work
    return tuple(max(length - work[1].distinct_tokens, 0) + 1 for length in schedule.workload.request_lengths)


def run_cases(sharing: Runner, schedule: Schedule, cases: Sequence[Case]) -> Iterator[list[Timing]]:
    """Yield each case's timings as they come, with sharing's first."""
    rng = np.random.default_rng(0)
    # A request that is too long should be refused before anything is compiled.
    sharing.prepare(schedule.body(rng, max(schedule.states or [length for _, length, _ in cases])))
    runners = contenders(sharing)
    for runner in runners.values():
        runner.warm_up()
    for via in dict.fromkeys(via for via, _, _ in cases):
        with _asking(runners, via, schedule.workload.clients) as asks:
            warm_up(asks, schedule, rng)
            for case in cases:
                if case[0] == via:
                    yield time_case(asks, schedule, rng, case)


@contextmanager
def _asking(runners: Mapping[str, Runner], via: str, clients: int) -> Generator[dict[str, Ask]]:
    if via == IN_PROCESS:
        yield {name: partial(ask_in_process, runner, clients=clients) for name, runner in runners.items()}
        return
    with ExitStack() as servers:
        ports = {
            name: servers.enter_context(serving(runner, clients=clients, warm_tokens=1))
            for name, runner in runners.items()
        }
        # With a connection for each turn, the server's accepting it would be timed too.
        yield {name: servers.enter_context(connected(port, clients)) for name, port in ports.items()}
