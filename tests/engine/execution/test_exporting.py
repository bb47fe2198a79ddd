"""A GPU's programs are traced once, by another process. Here the CPU's are made to go the same way."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from omnijax.engine.execution import exporting
from omnijax.engine.execution.exporting import call_traced_once

TRACED = []


def scaled(parts, *, by):
    TRACED.append(by)
    return parts["x"] * by, parts["y"] + by


def run(by=2, size=3):
    parts = {"x": np.arange(size, dtype=np.float32), "y": np.int32(1)}
    x, y = jax.jit(lambda parts: call_traced_once(scaled, parts, by=by))(parts)
    assert (x.tolist(), y) == ([by * index for index in range(size)], 1 + by)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(exporting, "keeps_traces", lambda: True)
    values = {"jax_compilation_cache_dir": str(tmp_path)}
    monkeypatch.setattr(type(jax.config), "values", property(lambda _: values))
    TRACED.clear()
    return tmp_path


def test_a_trace_is_kept_for_its_shapes_options_and_code(monkeypatch):
    for _ in range(2):
        run()
        run(by=5)
        run(size=4)
    assert TRACED == [2, 5, 2]

    monkeypatch.setattr(exporting, "_code", lambda: "another release")
    run()
    assert TRACED == [2, 5, 2, 2]


def test_a_damaged_trace_is_replaced(folder):
    run()
    [file] = folder.glob("traced-*")
    file.write_bytes(file.read_bytes()[:-9])

    run()
    run()

    assert TRACED == [2, 2]


def test_without_a_folder_to_write_to_every_call_traces(folder):
    folder.rmdir()

    run()
    run()

    assert TRACED == [2, 2]


@pytest.mark.costly
def test_another_process_traces_unless_its_code_differs(monkeypatch, caplog):
    monkeypatch.setattr(exporting, "traces_apart", lambda: True)
    run()
    assert TRACED == []

    monkeypatch.setattr(exporting, "_code", lambda: "the release before an upgrade")
    run()
    assert TRACED == [2]
    assert "have changed since its parent started" in caplog.text


SERVE_AND_LIST = """
import sys, pathlib, jax
from dataclasses import replace
from omnijax.engine import tuning
from omnijax.engine.execution import exporting
from omnijax.settings import Settings
from serving.bench.contenders import open_runner
from PIL import Image
tuning.CPU = replace(tuning.GPU, buckets=(256,), cuts=(0.5,))
exporting.keeps_traces = exporting.traces_apart = lambda: sys.argv[2] == "apart"
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
body = {"state": "late", "questions": {"q": {"type": "noul", "instructions": "?"}}}
body["images"] = [Image.new("RGB", (64, 64))]
answer = open_runner(Settings(cache_mb=16), "tiny").decide(body)["answers"]["q"]["noul"]
print(answer, len([*pathlib.Path(sys.argv[1]).glob("traced-*")]))
"""


@pytest.mark.thorough
def test_a_model_answers_alike_from_kept_traces_which_its_next_start_finds(folder):
    def start(way):
        ran = subprocess.run([sys.executable, "-c", SERVE_AND_LIST, folder, way], capture_output=True)
        assert (ran.returncode, ran.stderr.decode()) == (0, "")
        return tuple(map(float, ran.stdout.split()))

    (plain, none), first, second = map(start, ["here", "apart", "apart"])

    assert none == 0
    assert first == second == (pytest.approx(plain, abs=1e-6), 2)
