"""Run a peer as a process that keeps its model loaded, and search for its best settings."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import LABELS, Log, random_tokens
from omnijax.runtime.allocator import KEPT_BYTES
from omnijax.runtime.cores import usable_cores

KEPT_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(KEPT_BYTES)}
"""`omnijax.runtime.allocator` does the same for us."""
BATCH = 16
PROBE_TOKENS, TUNING_TOKENS = 64, 512
HOPELESS = 2
"""Settings that take so many times as long on the probe are not tried on the longer row."""
CLEARLY_FASTER = 0.95
"""A smaller gain may be noise, and a setting kept by chance can cost the peer dearly on longer rows."""


@dataclass(frozen=True)
class Peer:
    name: str
    command: tuple[Path | str, ...]
    files: Mapping[str, str]
    modes: tuple[str, ...]
    choices: Mapping[str, tuple[Any, ...]]
    """These values are tried for each setting, the likeliest first."""


class Worker:
    def __init__(self, peer: Peer, settings: Mapping[str, Any]) -> None:
        self.peer, self.settings = peer, dict(settings)
        threads = usable_cores()
        arguments = {**peer.files, **settings, "labels": LABELS, "threads": threads, "batch": BATCH}
        environment = os.environ | (KEPT_HEAP if settings["kept_heap"] else {}) | {"OMP_NUM_THREADS": str(threads)}
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*peer.command, json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=environment,
        )
        self.about: str = self._read()["about"]

    def run(self, mode: str, rows: Sequence[np.ndarray], shared: int = 0) -> tuple[float, np.ndarray]:
        """Give the seconds by the peer's own clock, and the labels' logits after each row."""
        task = {"mode": mode, "rows": [row.tolist() for row in rows], "shared": shared}
        print(json.dumps(task), file=self._process.stdin, flush=True)
        reply = self._read()
        return reply["seconds"], np.array(reply["logits"])

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        self._errors.seek(0)
        raise RuntimeError(f"{self.peer.name} stopped:\n{self._errors.read()[-3000:]}")


def first_choices(peer: Peer) -> dict[str, Any]:
    return {name: values[0] for name, values in peer.choices.items()}


def best_settings(peer: Peer, log: Log) -> dict[str, Any]:
    """Change one setting at a time, and keep each change that makes one row clearly faster."""
    row = random_tokens(np.random.default_rng(0), TUNING_TOKENS)

    def measure(settings: Mapping[str, Any], best_probe: float) -> tuple[float, float]:
        with closing(Worker(peer, settings)) as worker:
            probe = min(worker.run("plain", [row[:PROBE_TOKENS]])[0] for _ in range(2))
            hopeless = probe > HOPELESS * best_probe
            seconds = np.inf if hopeless else min(worker.run("plain", [row])[0] for _ in range(2))
        summary = f"{PROBE_TOKENS} tokens {probe:.3f} s" + f", {TUNING_TOKENS} tokens {seconds:.3f} s" * (not hopeless)
        log(f"tuning {peer.name}", f"{json.dumps(settings)}: {summary}")
        return seconds, probe

    best = first_choices(peer)
    seconds, probe = measure(best, np.inf)
    for name, values in peer.choices.items():
        for value in values[1:]:
            if (times := measure(trial := best | {name: value}, probe))[0] < CLEARLY_FASTER * seconds:
                best, (seconds, probe) = trial, times
    return best
