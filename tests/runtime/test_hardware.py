import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from omnijax.model.config import ExpertsConfig
from omnijax.runtime import hardware
from omnijax.runtime.hardware import Hardware
from omnijax.settings import Settings
from pallas_kernels.check.cases import Case
from tests.engine.models import HYBRID, LLAMA, VISION
from tests.tiny import WRITERS

GIB = 2**30
FIRST_CHECK = """
import json, sys
from jax._src import xla_bridge
from omnijax.runner import Runner
from omnijax.runtime import hardware
from omnijax.settings import Settings

def check(requested, cases):
    print(json.dumps(xla_bridge.backends_are_initialized()), flush=True)
    raise SystemExit

hardware.usable_kernels = check
for folder in sys.argv[1:]:
    try:
        Runner.open(Settings(folder))
    except SystemExit:
        pass
"""


def default_cache_bytes(monkeypatch, platform, memory):
    found = replace(Hardware.find(Settings()), platform=platform)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: memory)])
    return found.cache_bytes()


@pytest.mark.parametrize(("limit", "weights", "expected"), [(105, 8, 32), (60, 8, 16), (18, 8, 2), (12, 8, 0.5)])
@pytest.mark.parametrize("stray_bytes", [0, -12_345])
def test_a_gpu_s_cache_follows_its_free_memory_in_powers_of_two(monkeypatch, limit, weights, expected, stray_bytes):
    memory = {"bytes_limit": limit * GIB, "bytes_in_use": weights * GIB + stray_bytes}

    assert default_cache_bytes(monkeypatch, "gpu", memory) == expected * GIB


def test_a_full_gpu_gets_no_cache_to_speak_of(monkeypatch):
    assert 0 <= default_cache_bytes(monkeypatch, "gpu", {"bytes_limit": 9 * GIB, "bytes_in_use": 8 * GIB}) < 1024


@pytest.mark.parametrize(
    ("platform", "memory"), [("cpu", {"bytes_limit": 99 * GIB, "bytes_in_use": 0}), ("cpu", None), ("gpu", None)]
)
def test_a_cpu_and_a_gpu_that_does_not_tell_its_memory_get_a_gigabyte(monkeypatch, platform, memory):
    assert default_cache_bytes(monkeypatch, platform, memory) == GIB


ALWAYS = [
    ("attention", (16,), "bfloat16"),
    ("rotary", (16, LLAMA.rotary_size), "bfloat16"),
    ("product", (), "bfloat16"),
]


@pytest.mark.parametrize(
    ("settings", "decoder", "vision", "expected"),
    [
        (Settings(), LLAMA, None, ALWAYS),
        (
            Settings(),
            replace(LLAMA, width=96, experts=ExpertsConfig(count=8, chosen=2, width=32)),
            None,
            [*ALWAYS, ("experts", (96, 32), "bfloat16")],
        ),
        (
            Settings(dtype="float32", exact=True),
            HYBRID,
            None,
            [
                ("attention", (16,), "float32", True),
                ("delta rule", (16, 16), "float32", True),
                ("convolution", (16, 16), "float32"),
                ("rotary", (16, HYBRID.rotary_size), "float32"),
                ("product", (), "float32", True),
                ("norm", (HYBRID.width,), "float32"),
            ],
        ),
        (
            Settings(quantize="int8"),
            HYBRID,
            replace(VISION, width=144),
            [
                ("attention", (16,), "bfloat16"),
                ("rotary", (16, HYBRID.rotary_size), "bfloat16"),
                ("product", (), "bfloat16"),
                ("8-bit product", (), "bfloat16"),
                ("attention", (72,), "float16"),
                ("rotary", (72, 72), "float16"),
                # Training keeps to bfloat16.
                *(
                    (name, (16, 16), dtype)
                    for name in ("delta rule", "convolution")
                    for dtype in ("float16", "bfloat16")
                ),
            ],
        ),
    ],
    ids=["llama", "experts", "exact-float32", "8-bits-with-a-tower"],
)
def test_the_kernel_check_tries_only_what_the_model_uses(monkeypatch, settings, decoder, vision, expected):
    tried = []
    monkeypatch.setattr(hardware, "usable_kernels", lambda _, cases: tried.extend(cases) or ("xla", None))

    Hardware.find(settings, decoder, vision)

    assert sorted(tried) == sorted(Case(*fields) for fields in expected)


@pytest.mark.thorough
def test_no_family_starts_a_back_end_before_the_kernel_check_has_had_the_gpu(tiny_folder):
    folders = [tiny_folder(name) for name in WRITERS]

    ended = subprocess.run([sys.executable, "-c", FIRST_CHECK, *folders], capture_output=True, text=True, check=True)

    assert dict(zip(WRITERS, map(json.loads, ended.stdout.split()), strict=True)) == dict.fromkeys(WRITERS, False)
