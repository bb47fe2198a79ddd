"""A flight is a pack that has been launched, and not yet collected."""

import re
from collections import Counter
from collections.abc import Hashable

import jax

from omnijax.engine.cache.results import Features
from omnijax.engine.cache.tree import Forest
from omnijax.engine.execution.readout import Pending
from omnijax.engine.jobs import Job, Task
from omnijax.engine.planning.planner import Plan
from omnijax.errors import InferenceError

XLA_STATUS = re.compile(r"(RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN|UNAVAILABLE|ABORTED|FAILED_PRECONDITION): ")


class Flight:
    outcome: Pending | Exception
    number: int
    """Flights are numbered in the order in which they will be collected."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.pictures: dict[Hashable, Features] = {}
        """These pictures' tokens are cached once it is known to be finite."""
        self.tokens: Counter[Job] = Counter()
        """Each job pays for so many of its tokens."""
        self.finishes: list[Task] = []

    @property
    def jobs(self) -> set[Job]:
        return {*self.tokens, *(share.job for share in self.plan.layout.wants.shares), *(t.job for t in self.finishes)}

    @property
    def running(self) -> bool:
        return not isinstance(self.outcome, Exception) and not self.outcome.is_ready()

    def book(self) -> None:
        """Mark what it computes as taken, so that no other pack is planned for that."""
        for node, payer in self.plan.layout.chosen.items():
            self.tokens[payer.job] += node.end - node.start
            for task in node.wanted_by:
                task.missing = [at for at in task.missing if not node.start <= at < node.end]
                if not task.missing:
                    task.job.launched[task] = task.job.waiting.pop(task)
                    self.finishes.append(task)
            node.wanted_by = {}
        for job, tokens in self.tokens.items():
            job.computed_tokens += tokens

    def rewind(self, forest: Forest) -> None:
        """Have the unfinished rows of its jobs computed again."""
        for job, tokens in self.tokens.items():
            job.computed_tokens -= tokens
        for job in self.jobs:
            job.alone, job.waiting, job.launched = True, job.launched | job.waiting, {}
            job.features.clear()
            for task in job.waiting:
                forest.rewind(task)


def is_device_fault(error: Exception) -> bool:
    """Once jax has called a program, it reports XLA's errors in later calls as a plain `ValueError`."""
    if isinstance(error, ValueError) and XLA_STATUS.match(str(error)):
        return True
    return isinstance(error, InferenceError | jax.errors.JaxRuntimeError | MemoryError)


def explained(fault: Exception) -> InferenceError:
    exhausted = isinstance(fault, MemoryError) or "RESOURCE_EXHAUSTED" in str(fault)
    return InferenceError("the device ran out of memory; send less, or lower --cache-mb" if exhausted else str(fault))
