"""Trace a GPU's large programs once, and keep them on disk beside the compiled ones.

jax finds a compiled program by its trace, so it would trace at every start. With Mosaic's kernels that holds the GIL
for seconds a bucket, so there each program is traced by a process of its own, which needs no GPU.
"""

import hashlib
import io
import logging
import os
import pickle
import subprocess
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax import export
from jax.sharding import AbstractDevice, AbstractMesh

from omnijax.errors import OmnijaxError
from omnijax.files import replacing
from pallas_kernels.fingerprint import fingerprint
from pallas_kernels.tiles import has_mosaic, target_device, target_generation

logger = logging.getLogger(__name__)

CHILD = (sys.executable, "-P", "-c", f"from {__name__} import trace_for_parent; trace_for_parent()")
PATIENCE_SECONDS = 600
TRITON_CALLS = ("__gpu$xla.gpu.triton", "triton_kernel_call_ffi")
"""jax does not promise that these run on another version of it, and a kept trace never meets one."""


class _Order(NamedTuple):
    """This is all that a trace depends on, so its digest names the file."""

    function: Callable[..., Any]
    structure: Any
    leaves: list[tuple[tuple[int, ...], str]]
    options: dict[str, Any]
    platform: str
    device: str
    code: str

    def pickled(self) -> bytes:
        """A `fast` pickle does not depend on which equal objects are the same one, so it is alike in every process."""
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.fast = True
        pickler.dump(self)
        return file.getvalue()

    def trace(self) -> bytes:
        def flat(*leaves: Any) -> Any:
            return self.function(*jax.tree.unflatten(self.structure, leaves), **self.options)

        unchecked = [*map(export.DisabledSafetyCheck.custom_call, TRITON_CALLS)]
        exporter = export.export(jax.jit(flat), platforms=[self.platform], disabled_checks=unchecked)
        return zlib.compress(exporter(*(jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves)).serialize(), 1)


def keeps_traces() -> bool:
    return jax.default_backend() == "gpu"


def traces_apart() -> bool:
    return keeps_traces() and has_mosaic(target_generation())


def call_traced_once(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Call it under `jit`, on one device. It must give arrays or plain tuples of them, and has no derivative."""
    if not keeps_traces():
        return function(*operands, **options)
    # Importing a back end tells XLA where its run-time library is, and a kept trace would import nothing.
    for back_end in ("triton_ops", "mosaic_ops")[: 1 + has_mosaic(target_generation())]:
        with suppress(ImportError):  # Without it, the trace holds XLA's versions.
            import_module(f"pallas_kernels.{back_end}")
    leaves, structure = jax.tree.flatten(operands)
    shapes = [(leaf.shape, leaf.dtype.name) for leaf in leaves]
    order = _Order(function, structure, shapes, options, export.default_export_platform(), target_device(), _code())
    return export.deserialize(_kept(order)).call(*leaves)


def _kept(order: _Order) -> bytearray:
    message, folder = order.pickled(), jax.config.values["jax_compilation_cache_dir"]
    file = Path(folder, f"traced-{hashlib.sha256(message).hexdigest()}") if folder and "://" not in folder else None
    if file:
        with suppress(OSError, zlib.error):  # A file that is missing or damaged is written anew.
            return bytearray(zlib.decompress(file.read_bytes()))
    traced = (traces_apart() and _trace_apart(message)) or order.trace()
    if file:
        with suppress(OSError, OmnijaxError), replacing(file) as draft:  # With a read-only folder, every start traces.
            draft.write_bytes(traced)
    return bytearray(zlib.decompress(traced))


def _trace_apart(message: bytes) -> bytes | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_TRACEBACK_FILTERING": "off",
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
    }
    try:
        return subprocess.run(
            CHILD, input=message, env=environment, capture_output=True, check=True, timeout=PATIENCE_SECONDS
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        logger.warning("tracing in this process, which is slower, since another could not: %s", said or error)
        return None


def trace_for_parent() -> None:
    order: _Order = pickle.load(sys.stdin.buffer)
    if order.code != _code():
        sys.exit("the installed code or the tuned tiles have changed since its parent started")
    device = AbstractDevice(order.device, num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        sys.stdout.buffer.write(order.trace())


@cache
def _code() -> str:
    return fingerprint([version(name) for name in ("jax", "jaxlib", "flax")], Path(__file__).parents[2])
