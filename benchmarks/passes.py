"""Time rows through the engine in one process, with random weights: by default, in exact mode and in 8 bits.

    python -m benchmarks.passes --profile
    python -m benchmarks.passes --shape 27b --modes default int8 --lengths-file lengths.json

A time runs from a row's tokens to its logits on the host. The modes take turns, each on weights of its own.
"""

import statistics
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.measuring import Log, alternate, medians, parser, positive, random_tokens, row_of, run_rows, time_cold
from omnijax.engine.engine import Engine
from omnijax.engine.rows import Row
from omnijax.runtime.cores import usable_cores
from omnijax.settings import Settings
from omnijax.synthetic.models import RANDOM_SHAPES
from serving.bench.contenders import open_runner
from serving.bench.requests import read_lengths

MODES: dict[str, dict[str, Any]] = {"default": {}, "exact": {"exact": True}, "int8": {"quantize": "int8"}}
IN_A_TURN = 20
"""A GPU's clock follows its recent power draw, so a mode with one row a turn would run at the others' speed."""
KINDS = {
    "products": ("nvjet", "gemm", "matrix_product"),
    "rounding to 8 bits": ("round_lines",),
    "delta rule": ("delta_",),
    "convolution": ("short_conv",),
    "attention": ("masked_attention", "rotary_heads"),
}
"""A kernel is of the first kind that has a part of its name."""
OTHERS = "norms, gates and tables"


def compile_for(engines: list[Engine], lengths: list[int]) -> None:
    """Compile side by side the buckets that rows of these lengths are likely to need."""
    sizes = {
        (engine, engine.buckets.fitting(min(length, engine.buckets.budget))) for engine in engines for length in lengths
    }

    def compile_one(engine: Engine, size: int) -> None:
        engine.executor.compile(None, engine.sizes.empty_pack(size))

    with ThreadPoolExecutor(max(usable_cores() // 2, 1)) as threads:
        list(threads.map(compile_one, *zip(*sizes, strict=True)))


def time_rows(engine: Engine, rows: list[Row], _: int) -> float:
    return statistics.mean(time_cold(engine, [row]) for row in rows)


def profile(engine: Engine, row: Row) -> tuple[dict[str, float], int]:
    """Give the milliseconds for which the device runs each kind of kernel, and the count of kernels."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    engine.forget()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run_rows(engine, [row])
        planes = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes
        kernels = [one for plane in planes if "/device:" in plane.name for line in plane.lines for one in line.events]
    milliseconds: Counter[str] = Counter()
    for kernel in kernels:
        kind = next((kind for kind, parts in KINDS.items() if any(part in kernel.name for part in parts)), OTHERS)
        milliseconds[kind] += kernel.duration_ns / 1e6
    return dict(milliseconds.most_common()), len(kernels)


def main(arguments: list[str] | None = None) -> None:
    flags = parser(__doc__, rounds=7)
    flags.add_argument("--shape", choices=list(RANDOM_SHAPES), default="4b")
    flags.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    flags.add_argument("--lengths", nargs="*", type=positive, default=[128, 1024, 2048], help="the tokens in each row")
    flags.add_argument("--lengths-file", type=lambda name: read_lengths(Path(name)), help="also time these rows' mean")
    flags.add_argument("--profile", action="store_true", help="also say where a GPU's time goes")
    chosen = flags.parse_args(arguments)
    log, rng = Log(chosen.output, "passes", chosen.shape), np.random.default_rng(0)
    engines = {mode: open_runner(Settings(**MODES[mode]), chosen.shape).engine for mode in chosen.modes}
    cases = {f"row-{length}": [length] for length in chosen.lengths}
    cases |= {"traffic": chosen.lengths_file} if chosen.lengths_file else {}
    compile_for([*engines.values()], [length for lengths in cases.values() for length in lengths])
    for case, lengths in cases.items():
        rows = [row_of(random_tokens(rng, length)) for length in lengths * (IN_A_TURN if len(lengths) == 1 else 1)]
        contenders = {mode: partial(time_rows, engine, rows) for mode, engine in engines.items()}
        for engine in engines.values():
            # A GPU records a program's command buffer in its second run.
            time_rows(engine, 2 * [*{engine.buckets.fitting(len(row.tokens)): row for row in rows}.values()], 0)
        seconds = alternate(contenders, chosen.rounds)
        middle, first = medians(seconds), chosen.modes[0]
        ratios = (
            f"; {mode} {1000 * middle[mode]:.2f} ms, {middle[mode] / middle[first]:.2f} ×" for mode in chosen.modes[1:]
        )
        log(case, f"{first} {1000 * middle[first]:.2f} ms{''.join(ratios)}", seconds=seconds)
        for mode, engine in engines.items() if chosen.profile and len(lengths) == 1 else ():
            kinds, count = profile(engine, rows[0])
            parts = "".join(f"; {kind} {own:.2f}" for kind, own in kinds.items())
            log(f"{case}-{mode}-profile", f"{sum(kinds.values()):.2f} ms in {count} kernels{parts}", milliseconds=kinds)


if __name__ == "__main__":
    main()
