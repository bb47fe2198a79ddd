"""The time from starting `omnijax serve` to /ready, less the loading: with no compiled programs kept, and then with.

python -m benchmarks.ready
python -m benchmarks.ready --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import WORK, Log, parser
from benchmarks.random_checkpoint import model_folder
from tests.serving.hosting import connect, served

CASES = {"cold": 60, "warm": 15}


def main(arguments: list[str] | None = None) -> None:
    flags = parser(__doc__, rounds=1)
    flags.add_argument("--model", default="0.8b", help="a shape for random weights, a hub id or a folder")
    flags.add_argument("--work", type=Path, default=WORK, help="where random checkpoints are kept")
    chosen = flags.parse_args(arguments)
    log, folder = Log(chosen.output, "ready", chosen.model), model_folder(chosen.model, chosen.work)
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    for _ in range(chosen.rounds):
        with tempfile.TemporaryDirectory() as home:
            for case, target in CASES.items():
                began, options = time.perf_counter(), ("--model", folder, "--dtype", "float32")
                with served(Path(home), *options, environment={"XDG_CACHE_HOME": home}) as server:
                    with connect(server.url) as client:
                        client.get("/ready").raise_for_status()
                    total, loading = time.perf_counter() - began, server.log("warming up")[0]["load_seconds"]
                summary = f"{total - loading:.1f} s beyond {loading:.1f} s of loading (target {target})"
                log(case, summary, met=total - loading <= target, seconds=total - loading, loading_seconds=loading)


if __name__ == "__main__":
    main()
