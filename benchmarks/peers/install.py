"""Each peer's own environment, and the model in the form that it reads. What exists already is used as it is."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.measuring import VOCABULARY
from omnijax.model.config import DecoderConfig

HERE = Path(__file__).parent
PYTHON_PACKAGES = ("torch", "transformers>=5.27", "gguf>=0.19")
LLAMA_PACKAGE = "llama.cpp=*=cpu*"


def torch_python(environment: Path) -> Path:
    python = environment / "bin" / "python"
    if not python.exists():
        _run(sys.executable, "-m", "venv", environment)
    if not list(environment.glob("lib/*/site-packages/transformers")):
        _run(python, "-m", "pip", "install", "--quiet", *PYTHON_PACKAGES)
    return python


def llama_shim(environment: Path, work: Path) -> Path:
    """`environment` has llama.cpp's include/ and lib/, as conda or `cmake --install` lay them out."""
    include, lib, shim = environment.absolute() / "include", environment.absolute() / "lib", work / "llama_shim.so"
    if not (include / "llama.h").exists():
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            sys.exit("llama.cpp is installed with micromamba, mamba or conda; get one, or give --llama-env")
        if environment.exists() and any(environment.iterdir()):
            sys.exit(f"{environment} has no include/llama.h; name llama.cpp's folder, or a new one")
        _run(conda, "create", "-y", "-q", "-p", environment, "--override-channels", "-c", "conda-forge", LLAMA_PACKAGE)
    linking = (f"-L{lib}", f"-Wl,-rpath,{lib}", "-lllama", "-lggml")
    _run("cc", "-shared", "-fPIC", f"-I{include}", HERE / "llama_shim.c", "-o", shim, *linking)
    return shim.absolute()


def gguf_file(folder: Path, config: DecoderConfig, python: Path, target: Path) -> Path:
    if not target.exists():
        draft = target.with_suffix(".draft")
        _run(python, HERE / "write_gguf.py", folder, draft, json.dumps(asdict(config)), VOCABULARY)
        draft.rename(target)
    return target


def _run(*command: object) -> None:
    if shutil.which(str(command[0])) is None:
        sys.exit(f"this needs the program {command[0]}")
    if subprocess.run(list(map(str, command))).returncode:
        sys.exit(f"{Path(str(command[0])).name} failed")
