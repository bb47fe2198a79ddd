"""XLA's real GPU compiler, driven without a GPU or a driver. It comes with the `gpu-compile` extra."""

import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental import topologies


class Target(NamedTuple):
    device: str
    major: int
    minor: int
    shared_memory: int


TARGETS = {
    "sm_80": Target("NVIDIA A100", 8, 0, 166_912),
    "sm_89": Target("NVIDIA L4", 8, 9, 101_376),
    "sm_90": Target("NVIDIA H100", 9, 0, 232_448),
}


class Usage(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int


class Program(NamedTuple):
    text: str
    """The optimised HLO."""
    thunks: str
    """What the runtime will do, step by step."""
    memory: object
    ptx: dict[str, str]
    """Of our kernels, by name."""

    def launches(self, kernel):
        triton, mosaic = rf'__gpu\$xla.gpu.triton".*name = \\?"{kernel}', rf'mosaic_gpu_v2".*?op_name="[^"]*/{kernel}/'
        return len(re.findall(f'custom_call_target="(?:{triton}|{mosaic})', self.text))

    def outside_command_buffers(self):
        """The steps that the host takes itself, one by one, instead of replaying them in a CUDA graph."""
        steps = re.findall(r"^( *)(\d+): (k\w+)(.*)", self.thunks, re.MULTILINE)
        assert steps
        # The dump lists what a command buffer holds twice: indented under it, and again on its own.
        captured = {number for indent, number, _, _ in steps if indent}
        free = [(kind, rest) for _, number, kind, rest in steps if number not in captured and kind != "kCommandBuffer"]
        return [kind + rest for kind, rest in free]

    def usage(self, kernel):
        shared = re.search(rf"{kernel}.*(?:shared_memory: |shmem_bytes=)(\d+)", self.thunks)
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "kernel.ptx")
            source.write_text(self.ptx[kernel])
            architecture = re.search(r"\.target (\w+)", self.ptx[kernel])[1]
            command = [_ptxas(), "-v", f"-arch={architecture}", f"--entry={kernel}", source, "-o", f"{source}.cubin"]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        registers, spilled = (
            re.search(form, report) for form in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
        )
        return Usage(int(shared[1]), int(registers[1]), int(spilled[1]))


def _ptxas():
    return next(file for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas").locate()


def _installed():
    try:
        return bool(metadata.version("jax-cuda13-plugin") and _ptxas())
    except metadata.PackageNotFoundError:
        return False


needs_compiler = pytest.mark.skipif(not _installed(), reason="needs the gpu-compile extra")


def mesh_of(target, devices=1):
    device, major, minor, shared_memory = TARGETS[target]
    features = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
    # Newer XLA captures cuBLAS in a command buffer only if it knows that CUDA is recent. Older XLA has no such fields.
    versions = 'runtime_version: "13.0.0" driver_version: "13.0.0"' * (jax.__version_info__ >= (0, 11))
    description = f"""
        platform_name: "CUDA" device_description_str: "{device}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            shared_memory_per_block_optin: {shared_memory} shared_memory_per_core: {shared_memory + 1024}
            shared_memory_per_block: 49152 threads_per_warp: 32 threads_per_block_limit: 1024
            threads_per_core_limit: 1536 registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: 58 fpus_per_core: 128 clock_rate_ghz: 2 memory_bandwidth: 300000000000
            {versions} l2_cache_size: 50331648 device_memory_size: 85899345920
        }}"""
    topology = topologies.get_topology_desc(target, "cuda", target_config=description, topology=f"1x1x{devices}")
    return jax.sharding.Mesh(np.array(topology.devices), ("heads",))


def compile_for(mesh, function, *arguments, **options):
    """`function` is jitted already. Array `arguments` may be abstract, and are replicated unless they say otherwise."""

    def placed(leaf):
        if not hasattr(leaf, "shape") or isinstance(getattr(leaf, "sharding", None), jax.NamedSharding):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = function.lower(*jax.tree.map(placed, arguments), **options)
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        thunks = "".join(path.read_text() for path in Path(folder).glob("*thunk_sequence*.txt"))
        sources = [path.read_text() for path in Path(folder).glob("*.ptx")]
    ours = (
        r"\.entry (masked_attention|delta_\w+|short_conv|rotary_heads|experts_\w+|matrix_product|r\w+_(?:norm|lines))\("
    )
    ptx = {name: source for source in sources for name in re.findall(ours, source)}
    return Program(compiled.as_text(), thunks, compiled.memory_analysis(), ptx)
