import ctypes
import json
import sys
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gated_delta_rule, masked_attention
from pallas_kernels.check import gpus, trial
from pallas_kernels.check import verdict as check
from pallas_kernels.check.cases import SUPPORTED_MODELS
from pallas_kernels.check.gpus import Gpu
from pallas_kernels.check.samples import Tree, attention_operands, delta_operands
from pallas_kernels.check.verdict import examine, usable_kernels
from tests.pallas_kernels import oracle
from tests.pallas_kernels.forests import Forest, Node

L4 = Gpu("NVIDIA L4", (8, 9), 13000)
STARTED = f"print({json.dumps({'case': 'attention'})!r}, flush=True)"
PASSED = f"{STARTED}; print({json.dumps({'case': 'attention', 'error': 0.0, 'problem': None})!r}, flush=True)"
WRONG = f"{STARTED}; print({json.dumps({'case': 'attention', 'error': 3.0, 'problem': 'it differs by 3'})!r})"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Has a GPU, and runs `child(code)` in place of the trial."""
    log = tmp_path / "children"
    log.touch()

    def child(code):
        counted = f"import os, sys, time; print(file=open({str(log)!r}, 'a'), flush=True); {code}"
        monkeypatch.setattr(check, "CHILD", (sys.executable, "-S", "-c", counted))

    machine = SimpleNamespace(gpus=[L4], versions={"jax-cuda13-plugin": "1"}, child=child)
    machine.children = lambda: len(log.read_text())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(check, "visible_gpus", lambda: machine.gpus)
    monkeypatch.setattr(check, "compiler_versions", lambda: machine.versions)
    child(PASSED)
    return machine


def test_no_child_starts_where_there_is_nothing_to_check(machine):
    assert usable_kernels("xla") == ("xla", None)
    assert usable_kernels("interpret") == ("interpret", None)
    machine.gpus = []
    assert usable_kernels("auto") == ("xla", None)
    assert usable_kernels("pallas") == ("xla", "running on XLA, without the Pallas kernels: no NVIDIA GPU is visible")
    machine.gpus = [Gpu("Tesla T4", (7, 5), 13000)]
    assert "the Tesla T4 has compute capability 7.5" in usable_kernels("auto")[1]
    machine.gpus, machine.versions = [L4], {"jax": "1"}
    assert "install omnijax[cuda]" in usable_kernels("auto")[1]
    machine.gpus = [L4._replace(driver=12080)]
    assert "install omnijax[cuda12]" in usable_kernels("auto")[1]
    assert machine.children() == 0


def test_a_pass_is_remembered_for_its_device_driver_and_versions(machine):
    assert [usable_kernels("auto"), usable_kernels("pallas")] == [("auto", None), ("pallas", None)]
    assert machine.children() == 1

    for change in (
        {"gpus": [L4._replace(name="NVIDIA L40S")]},
        {"gpus": [L4._replace(driver=13010)]},
        {"versions": {"jax-cuda13-plugin": "2"}},
    ):
        vars(machine).update(change)
        assert usable_kernels("auto") == usable_kernels("auto") == ("auto", None)
    assert machine.children() == 4


def test_the_child_gets_the_model_s_cases_and_its_pass_vouches_for_no_others(machine):
    cases = list(SUPPORTED_MODELS[:1])
    machine.child(f"assert sys.argv[2] == {json.dumps(cases, separators=',:')!r}; {PASSED}")

    assert usable_kernels("auto", cases) == usable_kernels("auto", cases) == ("auto", None)
    assert usable_kernels("auto", SUPPORTED_MODELS[:2])[0] == "xla"
    assert machine.children() == 2


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (WRONG, "(attention): it differs by 3"),
        (
            f"{STARTED}; print('LLVM ERROR: no\\n*** stack ***\\n    @ 0x1', file=sys.stderr); os.kill(os.getpid(), 9)",
            "(attention): its process was ended by signal 9 (Killed): LLVM ERROR: no",
        ),
        ("sys.exit('no CUDA')", "(starting): its process exited with 1: no CUDA"),
        (f"{PASSED}; sys.exit(3)", "(ending): its process exited with 3"),
        (STARTED, "(attention): its process ended early"),
        ("print('[1]')", "(starting): its process ended early"),
    ],
)
def test_a_failure_falls_back_to_xla_says_why_and_is_not_remembered(machine, code, reason):
    machine.child(code)

    kernels, why = usable_kernels("pallas")

    assert kernels == "xla"
    assert why.endswith(reason)
    machine.child(PASSED)
    assert usable_kernels("auto") == ("auto", None)
    assert machine.children() == 2


def test_where_mosaic_fails_triton_is_tried_before_xla(machine, monkeypatch):
    monkeypatch.setattr("pallas_kernels.tiles.MOSAIC_JAX", (0,))
    machine.gpus = [Gpu("NVIDIA H200", (9, 0), 13000)]
    machine.child(WRONG)
    assert usable_kernels("auto")[0] == "xla"

    machine.child(f"exec({PASSED!r} if sys.argv[1] == 'triton' else {WRONG!r})")
    kernels, why = usable_kernels("auto")

    assert kernels == "triton"
    assert why.endswith("with Mosaic's, they failed their check (attention): it differs by 3")
    assert usable_kernels("triton") == ("triton", None)
    assert usable_kernels("auto")[0] == "triton"
    assert machine.children() == 5


def test_a_child_that_hangs_is_ended(machine, monkeypatch):
    monkeypatch.setattr(check, "TIMEOUT_SECONDS", 0.2)
    machine.child("time.sleep(60)")

    assert usable_kernels("auto")[1].endswith("it did not end within 0.2 s")


def test_a_later_failure_withdraws_the_record(machine):
    usable_kernels("auto")
    machine.child(WRONG)

    assert examine("auto", trust_record=False).kernels == "xla"
    assert usable_kernels("auto")[0] == "xla"


def test_the_child_preallocates_nothing_and_needs_no_cache_folder(machine, monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    machine.child(f"assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'; print('noise'); {PASSED}")

    assert usable_kernels("auto") == usable_kernels("auto") == ("auto", None)


def test_gpus_are_read_from_the_driver(monkeypatch):
    def answering(function):
        return lambda answer, *arguments: setattr(answer._obj, "value", function(*arguments))

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=answering(lambda: 2),
        cuDeviceGet=answering(lambda index: index),
        cuDriverGetVersion=answering(lambda: 13000),
        cuDeviceGetAttribute=answering(lambda attribute, device: {75: 8, 76: 9 * device}[attribute]),
        cuDeviceGetName=lambda name, _, device: setattr(name, "value", [b"NVIDIA A100", b"NVIDIA L4"][device]),
    )
    settings = {"jax_platforms": None}
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(gpus, "jax", SimpleNamespace(config=SimpleNamespace(values=settings)))

    assert gpus.visible_gpus() == [Gpu("NVIDIA A100", (8, 0), 13000), L4]
    settings["jax_platforms"] = "cpu"
    assert gpus.visible_gpus() == []
    settings["jax_platforms"], driver.cuInit = "cuda,cpu", lambda flags: 100
    assert gpus.visible_gpus() == []


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda x: x, None),
        (lambda x: x + 0.25, "it differs from the XLA version by 0.25, where 0.1 is allowed"),
        (lambda x: x.at[1].set(jnp.nan), "it differs from the XLA version by nan, where 0.1 is allowed"),
        (lambda x: {}["shared memory"], "KeyError: 'shared memory'"),
    ],
)
def test_the_trial_notices_a_faulty_kernel(fault, problem):
    case = trial.Trial(lambda x, kernels: (x, x if kernels == "xla" else fault(x)), (np.ones(3, np.float32),), 0.1)

    assert trial.run(case, "pallas")["problem"] == problem


@pytest.mark.slow
def test_the_real_trial_passes_in_interpret_mode():
    verdict = examine("interpret", trust_record=False)

    assert verdict[:2] == ("interpret", None)
    assert {finding.case for finding in verdict.findings} == {case.name for case in SUPPORTED_MODELS}
    assert all(finding.error > 0 for finding in verdict.findings)


@pytest.mark.slow
def test_the_samples_are_the_tree_that_they_name():
    tree = Tree(70, (1, 30), stored=65, padding=3, bidirectional=True)
    forest = Forest([Node(70, None, True), Node(1, 0), Node(30, 0)], 104)
    query, key, value, _, pages = attention = attention_operands(tree, (2, 1), 16, "float32")
    *tokens, _, states = delta = delta_operands(tree, (1, 2), 16, "float32", chunk_size=16)

    keys, values = (np.concatenate(np.asarray(pool)[pages.table.page[:2]])[:65] for pool in pages[:2])
    sees = np.hstack([forest.real[:, None].repeat(65, 1), forest.sees()])
    expected = oracle.attention(query, np.vstack([keys, key]), np.vstack([values, value]), sees)
    np.testing.assert_allclose(masked_attention(*attention), expected, atol=1e-4, equal_nan=False)
    expected, _ = oracle.delta_rule(*tokens, parent=forest.parent, real=forest.real, initial={0: states[0]}, keep=[])
    np.testing.assert_allclose(gated_delta_rule(*delta)[0], expected, atol=1e-4, equal_nan=False)
