"""Store a benchmark's result, print it as a table, and compare it with an earlier one."""

from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import Struct

from omnijax.errors import OmnijaxError
from omnijax.files import replacing
from omnijax.formats import check_version

VERSION = 2
"""Version 1 had no file of lengths and no throughput, which the defaults below stand for."""
SHARING, PACKING, ROW_BY_ROW = "sharing", "packing alone", "row by row"
IN_PROCESS, OVER_HTTP = "in process", "HTTP"
HEADING = (
    f"{'':<11}{'state':>6}  {'questions':<10}{'':<14}"
    f"{'p50 ms':>10}{'p95 ms':>10}{'tokens':>8}{'× sharing':>11}{'mean ms':>10}"
)


class Workload(Struct, frozen=True):
    """Two results can be compared only if they have all this in common."""

    model: str
    dtype: str
    exact: bool
    questions: int
    options: int
    clients: int
    screenshot: bool
    request_lengths: tuple[int, ...] = ()
    """If there are any, a round has one request of each of these many tokens."""
    throughput: bool = False
    """If this is true, each client sends its next request as soon as it has its answer."""


class Timing(Struct, frozen=True):
    via: str
    state_tokens: int
    repeated: bool
    """This is true if a request's questions were all the same one."""
    contender: str
    p50_ms: float
    p95_ms: float
    pooled_ms: list[float]
    computed_tokens: int
    """This is the mean over the requests."""
    difference: float
    """No probability differed by more than this from the one that sharing gave."""
    sampled_questions: int | None = None
    """If set, only so many of a request's questions were asked, and times and tokens are scaled to all."""
    requests_per_second: float | None = None

    @property
    def case(self) -> tuple[str, int, bool]:
        return self.via, self.state_tokens, self.repeated

    def line(self, sharing: "Timing") -> str:
        kind = "repeated" if self.repeated else "distinct"
        figures = f"{self.p50_ms:>10.1f}{self.p95_ms:>10.1f}{self.computed_tokens:>8}"
        note = f"  scaled from {self.sampled_questions} of the questions" if self.sampled_questions else ""
        if rate := self.requests_per_second:
            note = f"  {rate:,.1f} requests/s, {rate * self.computed_tokens:,.0f} tokens/s{note}"
        start = f"{self.via:<11}{self.state_tokens:>6}  {kind:<10}{self.contender:<14}"
        return f"{start}{figures}{self.p50_ms / sharing.p50_ms:>11.2f}{fmean(self.pooled_ms):>10.1f}{note}"


class BenchResult(Struct, frozen=True):
    version: int
    workload: Workload
    machine: dict[str, str]
    warm_up: int
    rounds: int
    timings: list[Timing]

    @classmethod
    def load(cls, path: Path) -> "BenchResult":
        try:
            content = msgspec.json.decode(path.read_bytes(), type=dict)
            check_version(content.get("version"), VERSION, path)
            return msgspec.convert(content, cls)
        except OSError as error:
            raise OmnijaxError(f"cannot read {path}: {error.strerror}") from None
        except msgspec.DecodeError as error:
            raise OmnijaxError(f"{path} is not a result of `omnijax bench`: {error}") from None

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def check_comparable(old: BenchResult, workload: Workload, cases: list[tuple[str, int, bool]]) -> None:
    for field in workload.__struct_fields__:
        if (before := getattr(old.workload, field)) != (now := getattr(workload, field)):
            raise OmnijaxError(
                f"cannot compare: the earlier result has {field} = {before!r:.60}, and this run {now!r:.60}"
            )
    if not {timing.case for timing in old.timings} & set(cases):
        raise OmnijaxError("cannot compare: the earlier result has none of these --lengths by this --via")


def regressions(old: BenchResult, new: BenchResult, tolerance: float) -> list[str]:
    """List where sharing's p50, p95 or throughput is worse by more than that share. The baselines are not judged."""
    earlier = {timing.case: timing for timing in old.timings if timing.contender == SHARING}
    found = []
    for timing in new.timings:
        if timing.contender == SHARING and (before := earlier.get(timing.case)):
            case = f"{timing.via}, state of {timing.state_tokens}{', repeated questions' * timing.repeated}"
            for name, was, now in (("p50", before.p50_ms, timing.p50_ms), ("p95", before.p95_ms, timing.p95_ms)):
                if now > was * (1 + tolerance):
                    found.append(f"{case}: {name} rose from {was:.1f} ms to {now:.1f} ms")
            was, now = before.requests_per_second or 0, timing.requests_per_second or 0
            if was > now * (1 + tolerance):
                found.append(f"{case}: throughput fell from {was:.1f} requests/s to {now:.1f}")
    return found
