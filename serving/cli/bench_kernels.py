"""`omnijax bench kernels`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from omnijax.errors import OmnijaxError
from omnijax.files import check_writable
from omnijax.settings import Kernels

FEWEST_TUNED_TOKENS = 64
GPU_TOKENS = (128, 1024, 4096)
CPU_TOKENS = (512,)
Tokens = Annotated[
    list[int] | None, Parameter(consume_multiple=True, negative="", validator=validators.Number(gte=8, lte=32768))
]


def bench_kernels(
    *,
    tokens: Tokens = None,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    kernels: Kernels = "auto",
    tune: Annotated[bool, Parameter(negative="")] = False,
) -> None:
    """Time each kernel beside the XLA version and cuDNN attention, with the heads of a 4B model.

    Parameters
    ----------
    tokens
        The sizes of pack to time. Without it: 128, 1024 and 4096 on a GPU, and 512 on a CPU.
    dtype
        The precision of queries, keys and values.
    kernels
        What is timed beside the XLA version. Without a GPU that is nothing, unless it is interpret.
    tune
        First time other tiles and back ends on this GPU, and keep the fastest for all later runs. It takes minutes.
    """
    if tune:
        _tune(tokens or GPU_TOKENS, dtype, kernels)  # This must come before jax claims the GPU's memory.

    import jax

    from omnijax.runtime.hardware import Hardware
    from omnijax.settings import Settings
    from pallas_kernels.benchmark import time_kernels

    hardware = Hardware.find(Settings(dtype=dtype, kernels=kernels))
    numerics = hardware.numerics
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {numerics.dtype}, kernels: {numerics.kernels}")
    print(_line("", "tokens", "kernel ms", "XLA ms", "cuDNN ms", "XLA/kernel", "cuDNN/kernel", "difference"))
    refusals = {}
    for count in tokens or (CPU_TOKENS if hardware.platform == "cpu" else GPU_TOKENS):
        for timing in time_kernels(count, numerics.dtype, numerics.kernels):
            kernel, *others = seconds = [timing.seconds.get(name) for name in ("kernel", "xla", "cudnn")]
            times = (f"{1000 * one:.3f}" if one else "-" for one in seconds)
            ratios = (f"{other / kernel:.2f}" if other and kernel else "-" for other in others)
            difference = "-" if timing.difference is None else f"{timing.difference:.1e}"
            print(_line(timing.case, str(count), *times, *ratios, difference), flush=True)
            if timing.cudnn_refusal:
                refusals[timing.case] = timing.cudnn_refusal
    for case, refusal in refusals.items():
        print(f"cuDNN refused {case}: {refusal}")


def _tune(counts: Sequence[int], dtype: str, kernels: str) -> None:
    from pallas_kernels.check.gpus import visible_gpus
    from pallas_kernels.check.verdict import unusable_because
    from pallas_kernels.tiles import TunableTiles, generation_of
    from pallas_kernels.tuned import read_choices, store_choices, tiles_path
    from pallas_kernels.tuning.candidates import TUNED_CASES
    from pallas_kernels.tuning.search import fastest_tiles
    from pallas_kernels.tuning.timing import Timed

    def report(tiles: TunableTiles, timed: Timed) -> None:
        times = (f"{1e6 * own:.0f} ({1e6 * usual:.0f})" for own, usual in timed.seconds.values())
        print(f"  {tiles}: {f'left out, since {timed.problem}' if timed.problem else ', '.join(times)}", flush=True)

    if dtype == "float32" or kernels not in ("auto", "pallas"):
        raise OmnijaxError("--tune times the 16-bit kernels on a GPU: leave out --dtype and --kernels")
    if why := unusable_because(gpus := visible_gpus()):
        raise OmnijaxError(f"--tune needs a GPU that runs the kernels: {why}")
    with suppress(OSError):  # The check below names the cause.
        tiles_path().parent.mkdir(parents=True, exist_ok=True)
    check_writable(tiles_path())
    try:
        read_choices(tiles_path())
    except ValueError as error:
        raise OmnijaxError(f"{error}. Delete it, or name another file in OMNIJAX_TILES") from None
    counts = sorted({max(count, FEWEST_TUNED_TOKENS) for count in counts})
    print(f"Microseconds at {', '.join(map(str, counts))} tokens, and in brackets those of the built-in tiles")
    for case in TUNED_CASES:
        print(case.name, flush=True)
        store_choices(gpus[0].name, choices := fastest_tiles(case, generation_of(gpus[0].name), counts, report))
        print(f"  kept: {', '.join(str(choice.tiles) for choice in choices)}")
    print(f"The tiles are in {tiles_path()}\n")


def _line(case: str, tokens: str, *figures: str) -> str:
    return f"{case:<28}{tokens:>6}" + "".join(f"{figure:>13}" for figure in figures)
