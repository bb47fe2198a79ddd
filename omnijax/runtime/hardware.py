"""Decide what `auto` means on this machine for the precision, the kernels and the size of the cache."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.typing import DTypeLike

from omnijax.engine.tuning import Tuning, tuning_for
from omnijax.errors import OmnijaxError
from omnijax.model.config import DecoderConfig, VisionConfig
from omnijax.model.numerics import Numerics
from omnijax.model.sharding import device_mesh
from omnijax.settings import Settings
from pallas_kernels.check import usable_kernels
from pallas_kernels.check.cases import Case

logger = logging.getLogger(__name__)

WEIGHTS_SHARE = 0.6
"""Float32 weights may take this share of the free memory. The rest is for the store and a pack's activations."""
CPU_CACHE_BYTES = 2**30
WORKING_BYTES = 3 * 2**30
CACHE_SHARE = 0.5
"""On a GPU, the cache may take this share of what the weights and `WORKING_BYTES` leave free."""
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    platform: str
    numerics: Numerics
    float32_bytes: float
    """Weights of up to this size are stored in float32."""
    tuning: Tuning

    @classmethod
    def find(
        cls, settings: Settings, decoder: DecoderConfig | None = None, vision: VisionConfig | None = None
    ) -> "Hardware":
        """The kernel check tries what `decoder` and `vision` use, or without them what any supported model does."""
        # The check comes first, since its child process may need the GPU to itself.
        kernels, why = usable_kernels(settings.kernels, _kernel_cases(settings, decoder, vision) if decoder else None)
        if why:
            logger.warning(why)
        device = _devices(settings.tensor_parallel)[0]
        has_bfloat16 = device.platform != "cpu" and float(getattr(device, "compute_capability", 8)) >= 8
        dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if has_bfloat16 else "float32"
        float32_bytes = 0.0 if dtype == "bfloat16" else float("inf")
        if settings.dtype == "auto" and dtype == "float32":
            own_bytes = (device.memory_stats() or {}).get("bytes_limit", 0) * settings.tensor_parallel
            float32_bytes = WEIGHTS_SHARE * (own_bytes or _free_host_bytes())
        wide_activations = device.platform == "cpu" and dtype == "bfloat16"
        numerics = Numerics(dtype, settings.exact, kernels, device_mesh(settings.tensor_parallel), wide_activations)
        return cls(device.platform, numerics, float32_bytes, tuning_for(device.platform))

    def weight_dtype(self, parameters: int) -> DTypeLike:
        return jnp.float32 if 4 * parameters <= self.float32_bytes else jnp.bfloat16

    def cache_bytes(self) -> int:
        """Give the cache's default size. Call it once the weights are on the device."""
        memory = jax.local_devices()[0].memory_stats() or {}
        if self.platform == "cpu" or "bytes_limit" not in memory:
            return CPU_CACHE_BYTES
        free = max(memory["bytes_limit"] - memory["bytes_in_use"] - WORKING_BYTES, 0) * self.numerics.devices
        # The store's size is compiled in, so it is a power of two: a few bytes more or less must not change it.
        return 1 << max(int(CACHE_SHARE * free).bit_length() - 1, 0)


def _kernel_cases(settings: Settings, decoder: DecoderConfig, vision: VisionConfig | None) -> list[Case]:
    """Every GPU that can run the kernels has bfloat16, so that is what `auto` means here."""
    numerics = Numerics("float32" if settings.dtype == "float32" else "bfloat16")
    cases = [Case("attention", (decoder.head_size,), numerics.activation_dtype, settings.exact)]
    cases.append(Case("rotary", (decoder.head_size, decoder.rotary_size), numerics.activation_dtype))
    if settings.exact:
        cases.append(Case("norm", (decoder.width,), numerics.dtype))
    if settings.exact or numerics.dtype == "bfloat16":
        cases.append(Case("product", (), numerics.dtype, settings.exact))
    if settings.quantize:
        cases.append(Case("8-bit product", (), numerics.dtype))
    if delta := decoder.delta:
        sizes = (delta.key_size, delta.value_size)
        for dtype in dict.fromkeys([numerics.fine_dtype, replace(numerics, for_gradients=True).fine_dtype]):
            cases += [Case("delta rule", sizes, dtype, settings.exact), Case("convolution", sizes, dtype)]
    if decoder.experts:
        cases.append(Case("experts", (decoder.width, decoder.experts.width), numerics.activation_dtype))
        cases += [Case("product", (), "float32", exact=True)] * settings.exact
    if vision:
        size = vision.width // vision.heads
        cases += [Case("attention", (size,), numerics.fine_dtype), Case("rotary", (size, size), numerics.fine_dtype)]
    return list(dict.fromkeys(cases))


def _devices(needed: int) -> list[Any]:
    if needed > max(1, jax.config.values["jax_num_cpu_devices"]):
        with suppress(RuntimeError):  # If jax has already started, it keeps the devices that it has.
            jax.config.update("jax_num_cpu_devices", needed)
    devices = jax.local_devices()
    if len(devices) < needed:
        hint = f"; set JAX_NUM_CPU_DEVICES={needed} before jax starts" if devices[0].platform == "cpu" else ""
        raise OmnijaxError(f"--tensor-parallel is {needed}, but jax sees only {len(devices)} device(s){hint}")
    return devices


def _free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # The file may be missing, or say "max".
            free = min(free, int(Path(path).read_text()))
    return free
