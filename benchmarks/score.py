"""What `omnijax score` costs beyond the model's own work, and whether its memory grows with the file.

python -m benchmarks.score speed requests.jsonl --model starter
python -m benchmarks.score memory requests.jsonl
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from cyclopts import App

from omnijax.engine.rows import Row
from omnijax.limits import Limits
from omnijax.request import Json
from omnijax.research.records import read_records
from omnijax.research.scoring.run import score_file
from omnijax.research.scoring.scorer import LocalScorer
from omnijax.research.scoring.sources import RequestFile
from omnijax.runner import Runner
from serving.commands.flags import DEFAULT_FLAGS, ModelFlags
from tests.tiny import write_llama

OMNIJAX = [sys.executable, "-c", "from serving.cli import main; main()"]

app = App(help=__doc__, help_format="plaintext")


@app.command
def speed(requests: Path, /, *, lines: int = 200, flags: ModelFlags = DEFAULT_FLAGS) -> None:
    """Time scoring against as many tokens as the lines have distinct ones, run as plain rows that share nothing.

    Half of the plain rows run before the scoring and half after it. Loading, compiling and identifying the model
    are not timed; reading, tokenising and writing are.
    """
    bodies = _first_requests(requests, lines)
    scorer = LocalScorer(flags.settings())
    scorer.identity = cache(scorer.identity)
    runner = scorer.runner
    runner.warm_up()
    scorer.identity()
    tokens = _distinct_tokens(runner, bodies)
    plain = _plain_rows(runner, tokens, len(bodies))
    _time_rows(runner, plain[:1])
    list(runner.stream(bodies[:2]))
    compilations = runner.counters()["compilations"]

    plain_seconds = _time_rows(runner, plain[::2])
    runner.engine.forget()
    with tempfile.TemporaryDirectory() as folder:
        source = RequestFile(_write(Path(folder, "in.jsonl"), bodies), flags.limits)
        before, started = runner.counters(), time.perf_counter()
        tally = score_file(source, Path(folder, "out.jsonl"), scorer)
        seconds = time.perf_counter() - started
        counts = {name: count - before[name] for name, count in runner.counters().items()}
    plain_seconds += _time_rows(runner, plain[1::2])

    assert not tally.failed, tally.first_error
    print(f"{runner.name}, {len(bodies):,} lines, {tokens:,} distinct tokens")
    print(f"plain rows  {plain_seconds:7.2f} s")
    print(f"score       {seconds:7.2f} s  ({counts['computed_tokens']:,} tokens, {counts['padding_tokens']:,} padding)")
    print(f"ratio       {seconds / plain_seconds:7.3f}")
    if late := runner.counters()["compilations"] - compilations:
        print(f"{late} programs were compiled while the clock ran")


@app.command
def memory(requests: Path, /, *, lines: int = 200, model: str | None = None, suffix: str = ".jsonl") -> None:
    """Peak resident memory of the command on some lines and on ten times as many, no two with the same state.

    Without --model it uses a tiny one, beside which any growth stands out most.
    """
    bodies = _first_requests(requests, lines)
    with tempfile.TemporaryDirectory() as folder:
        source = model or str(write_llama(Path(folder, "model")))
        peaks = []
        for count in (len(bodies), len(bodies), 10 * len(bodies)):  # the first run fills the cache of compiled programs
            numbered = (
                body | {"state": f"{n}. {body['state']}"} for n, body in enumerate(islice(cycle(bodies), count))
            )
            path, output = _write(Path(folder, "in.jsonl"), numbered), Path(folder, f"out{suffix}")
            peaks.append(_peak_megabytes([*OMNIJAX, "score", path, "-o", output, "--overwrite", "--model", source]))
    print(f"{len(bodies):7,} lines  {peaks[1]:7.0f} MB")
    print(f"{10 * len(bodies):7,} lines  {peaks[2]:7.0f} MB")
    print(f"ratio          {peaks[2] / peaks[1]:7.3f}")


def _first_requests(path: Path, lines: int) -> list[Json]:
    return [record.request for record in islice(read_records(path, Limits()), lines)]


def _write(path: Path, bodies: Iterable[Json]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(body) + "\n" for body in bodies)
    return path


def _distinct_tokens(runner: Runner, bodies: Sequence[Json]) -> int:
    """The nodes of a trie of all rows, counted without the planner. It holds for causal rows of text."""
    nodes: dict[tuple[int, int], int] = {}
    for body in bodies:
        work = runner.prepare(body).work
        assert work
        for row in work[0].rows:
            node = -1
            for token in row.tokens.tolist():
                node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def _plain_rows(runner: Runner, tokens: int, count: int) -> list[Row]:
    ids = np.random.default_rng(0).integers(runner.engine.config.vocabulary, size=tokens, dtype=np.int32)
    adapter = next(iter(runner.loaded.decoders))
    return [Row(part, reads=(len(part) - 1,), adapter=adapter) for part in np.array_split(ids, count)]


def _time_rows(runner: Runner, rows: Sequence[Row]) -> float:
    """They are fed as `Runner.stream` feeds requests, so that their packs are full too."""
    engine, waiting = runner.engine, list(rows)
    engine.forget()
    started = time.perf_counter()
    while waiting or engine.busy:
        while waiting and engine.waiting_tokens < 2 * engine.buckets.budget:
            engine.add(engine.job([waiting.pop()]))
        engine.step()
        engine.trim()
    return time.perf_counter() - started


def _peak_megabytes(command: Sequence[str | Path]) -> float:
    with subprocess.Popen(command) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, "the command failed"
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    app()
