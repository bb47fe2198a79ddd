import ctypes
import json
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest

from omnijax.runtime import allocator
from omnijax.runtime.allocator import THREAD_CACHES

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
SCRIPT = """
import json, os, sys
from omnijax.runtime import allocator
print(os.getpid(), flush=True)
allocator.restart_with_thread_caches()
print(json.dumps([os.environ.get("GLIBC_TUNABLES"), allocator._ours_to_tune(), sys.argv[1:], sys.stdin.read()]))
"""


@pytest.mark.parametrize(
    ("given", "starts", "tunables"),
    [
        ({}, 2, THREAD_CACHES),
        ({"GLIBC_TUNABLES": "glibc.rtld.nns=4"}, 2, f"glibc.rtld.nns=4:{THREAD_CACHES}"),
        ({"GLIBC_TUNABLES": "glibc.malloc.arena_max=4"}, 1, "glibc.malloc.arena_max=4"),
        ({"MALLOC_ARENA_MAX": "4"}, 1, None),
    ],
)
def test_a_restart_happens_once_loses_nothing_and_leaves_a_user_s_settings_alone(given, starts, tunables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GLIBC_", "MALLOC_"))}
    environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-c", SCRIPT, "serve", "two words"]

    done = subprocess.run(command, env=environment | given, input="piped", capture_output=True, text=True, check=True)

    *ids, last = done.stdout.splitlines()
    assert ids == ids[:1] * starts
    assert json.loads(last) == [tunables, starts == 2, ["serve", "two words"], "piped"]


@pytest.mark.parametrize(
    ("given", "plugin", "driver", "tuned"),
    [
        ({}, True, True, False),
        ({"JAX_PLATFORMS": "cuda,cpu", "CUDA_VISIBLE_DEVICES": "1"}, True, True, False),
        ({}, False, True, True),
        ({}, True, False, True),
        ({"JAX_PLATFORMS": "cpu"}, True, True, True),
        ({"CUDA_VISIBLE_DEVICES": ""}, True, True, True),
    ],
)
def test_the_allocator_is_tuned_for_passes_or_else_beside_a_gpu_for_pictures(monkeypatch, given, plugin, driver, tuned):
    calls = []

    def library(name):
        if name and not driver:
            raise OSError(name)
        return SimpleNamespace(mallopt=lambda *setting: calls.append(setting))

    with monkeypatch.context() as patched:
        patched.setattr(os, "environ", given)
        patched.setattr(os, "execve", lambda *_: calls.append("restart"))
        patched.setattr(ctypes, "CDLL", library)
        patched.setattr(allocator, "find_spec", lambda _: plugin)
        allocator.restart_with_thread_caches()
        allocator.use_one_heap()
        allocator.keep_freed_memory()
        allocator.keep_freed_pictures()

    assert calls == (["restart", (-8, 1), (-4, 0), (-1, 2**30)] if tuned else [(-3, 2**25), (-1, 2**26)])
