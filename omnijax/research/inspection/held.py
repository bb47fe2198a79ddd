"""Compute a state once, and keep it on the device for as long as it is held."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

from omnijax.api import Model, runner_of
from omnijax.decision import Decision
from omnijax.engine.jobs import Cuts, common_length, sharing_keys
from omnijax.engine.rows import Row
from omnijax.errors import OmnijaxError
from omnijax.protocol.answers import Response
from omnijax.protocol.request import Json
from omnijax.research.inspection.rows import first_round
from omnijax.runner import Runner

log = logging.getLogger(__name__)


class HeldState:
    """`prefill` returns this. The state is let go by `release`, at the end of a `with`, or once nothing refers here."""

    def __init__(self, model: Model, state: Json, images: Sequence[Any] | None) -> None:
        runner = runner_of(model)
        if not runner.settings.reuse:
            raise OmnijaxError("a state cannot be held by a model that was loaded with reuse=False")
        self._model, self._runner = model, runner
        self._row = _stem(runner, state, images)
        self._state, self._images = deepcopy((state, images))
        self._released = False
        runner.turns.exclusively(self._hold)

    def __repr__(self) -> str:
        return f"<omnijax.research.HeldState: {self.tokens:,} tokens>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def tokens(self) -> int:
        """Count the tokens that are held: the start of the prompt, as far as it is the same for every question."""
        return 0 if self._released or self._row is None else len(self._row.tokens)

    def ask(self, questions: Mapping[str, Json]) -> Response:
        """Answer `questions` about this state, as `Model.decide` would."""
        if self._released:
            raise OmnijaxError("this state has been released: prefill it again")
        self._runner.turns.exclusively(self._hold)  # An interrupted pass may have emptied the store.
        return self._model.decide(self._state, questions, images=self._images)

    def release(self) -> None:
        self._runner.turns.exclusively(self._let_go)

    def _let_go(self) -> None:
        self._released = True
        self._runner.engine.unpin(self)

    def _hold(self) -> None:
        runner = self._runner
        if self._row is None or runner.engine.has_pinned(self):
            return
        job = runner.engine.job([self._row])
        decision = Decision.of_job(job)
        runner.add(decision)
        try:
            runner.engine.pin(self, job)
            while decision.outcome is None:
                runner.step()
            decision.result()
            if not runner.engine.has_pinned(self):
                raise OmnijaxError("requests under way fill the store: let them end, or raise cache_mb")
        except BaseException:
            runner.drop(decision)
            runner.engine.unpin(self)
            raise


def prefill(model: Model, state: Json, *, images: Sequence[Any] | None = None) -> HeldState:
    """Compute `state` now, and keep it whatever `cache_mb` is, so that `ask` computes only its questions."""
    return HeldState(model, state, images)


def _stem(runner: Runner, state: Json, images: Sequence[Any] | None) -> Row | None:
    """Find what the rows of every question about `state` start with, by encoding two different questions."""

    def first_row(state: Json, instructions: str) -> Row:
        kind = runner.loaded.family.dialect.question_types[0]
        criteria = {"choice": {"a": None, "b": None}, "score": ["a", "b"], "noul": None}[kind]
        question = {"type": kind, "instructions": instructions, "criteria": criteria}
        return first_round(runner, {"state": state, "questions": {"q": question}, "images": images}).rows[0]

    row = first_row(state, "Which?")
    keys = sharing_keys(row)
    common = common_length(keys, sharing_keys(first_row(state, "How?")))
    hinted = max((hint for hint in row.keep_at if hint <= common), default=0)
    end = Cuts(row.spans, runner.engine.buckets.cut_step).at_or_before(hinted)
    if not end or (state and common_length(keys, sharing_keys(first_row(f"?{state!r:.9}", "Which?"))) >= hinted):
        log.warning("%s cannot compute this state apart from its questions, so each `ask` computes it.", runner.name)
    if not end:
        return None
    return Row(
        row.tokens[:end],
        spans=tuple(span for span in row.spans if span <= end),
        pictures=tuple((start, picture) for start, picture in row.pictures if start < end),
        keep_at=(end,),
        adapter=row.adapter,
    )
