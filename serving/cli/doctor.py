import platform
import sys
from importlib.metadata import version

from omnijax import __version__
from omnijax.settings import Dtype, Kernels, Settings


def doctor(
    *,
    dtype: Dtype = "auto",
    kernels: Kernels = "auto",
) -> None:
    """Print versions, devices and the chosen kernels; check the kernels and exact mode on this machine.

    The exit status is 1 if a check fails, or if the kernels cannot run although there is a GPU or they were asked for.

    Parameters
    ----------
    dtype
        The precision in which exact mode is tested.
    kernels
        The kernels to check. With interpret they run on any device, slowly.
    """
    import jax

    from omnijax.runtime.hardware import Hardware
    from omnijax.synthetic.exactness import WITH_EXPERTS, exact_mode_differences
    from pallas_kernels.check.gpus import compiler_versions, visible_gpus
    from pallas_kernels.check.verdict import examine
    from pallas_kernels.tiles import has_mosaic, target_generation

    versions = {"python": platform.python_version(), "omnijax": __version__, "flax": version("flax")}
    _section("Versions", versions | compiler_versions())

    verdict = examine(kernels, trust_record=False)  # This must come before jax claims the GPU's memory.
    hardware = Hardware.find(Settings(dtype=dtype, kernels=verdict.kernels))
    devices = {}
    for index, (name, (major, minor), driver) in enumerate(visible_gpus()):
        devices[f"GPU {index}"] = f"{name}, sm_{major}{minor}, driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
    for device in jax.local_devices():
        limit = (device.memory_stats() or {}).get("bytes_limit")
        devices[f"jax {device}"] = device.device_kind + (f", {limit / 2**30:.1f} GiB for jax" if limit else "")
    _section("Devices", devices)

    chosen: str = verdict.kernels
    if chosen not in ("xla", "interpret"):
        mosaic = chosen != "triton" and has_mosaic(target_generation())
        chosen = f"pallas on {'Mosaic and ' * mosaic}Triton, tiles for {target_generation()}"
    lines = {"chosen": chosen, "dtype": hardware.numerics.dtype} | ({"why": verdict.reason} if verdict.reason else {})
    for case, error, problem in verdict.findings:
        lines[case] = f"FAILED: {problem}" if problem else f"ok, within {error:.1e} of XLA"
    _section("Kernels", lines)

    differences = exact_mode_differences(hardware)
    differences |= {f"{way}, with experts": by for way, by in exact_mode_differences(hardware, WITH_EXPERTS).items()}
    _section(
        "Exact mode",
        {way: f"FAILED: differs by {by:.1e}" if by else "ok, bit-identical" for way, by in differences.items()},
    )
    if verdict.reason or any(differences.values()):
        sys.exit(1)


def _section(title: str, lines: dict[str, str]) -> None:
    width = max(map(len, lines))
    print(title, *(f"  {name:<{width}}  {text}" for name, text in lines.items()), sep="\n", flush=True)
