"""Tensors in safetensors files: listed from the headers, and read one at a time."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401  (safetensors reads bfloat16 only once NumPy knows it)
import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.errors import CheckpointError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    file: str
    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: tensor {self.name} {cause}")


class IndexFile(Struct):
    weight_map: dict[str, str]


def list_tensors(checkpoint: Checkpoint, file: str) -> dict[str, Stored]:
    with _opened(checkpoint, file) as reader:
        headers = {name: reader.get_slice(name) for name in reader.keys()}  # noqa: SIM118
        kinds = {name: (tuple(header.get_shape()), header.get_dtype()) for name, header in headers.items()}
    label, path = checkpoint.label(file), checkpoint.path(file)

    def read(name: str, dtype: str) -> np.ndarray:
        if dtype not in FLOATS:
            raise CheckpointError(f"{label}: tensor {name} is {dtype}, and quantised weights are not implemented")
        with _reading(label), safe_open(path, "numpy", backend="pread") as reader:
            return reader.get_tensor(name)

    return {name: Stored(label, name, shape, partial(read, name, dtype)) for name, (shape, dtype) in kinds.items()}


def weight_files(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.has(INDEX):
        return sorted(set(checkpoint.read(INDEX, IndexFile).weight_map.values()))
    if not checkpoint.has(SINGLE):
        raise checkpoint.error(SINGLE, f"the file is missing, and so is {INDEX}; weights must be safetensors")
    return [SINGLE]


def weight_names(checkpoint: Checkpoint) -> list[str]:
    """The names in a whole model, without fetching its shards."""
    if checkpoint.has(INDEX):
        return list(checkpoint.read(INDEX, IndexFile).weight_map)
    return list(list_weights(checkpoint))


def list_weights(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Every tensor of a whole model, over all its shards."""
    tensors: dict[str, Stored] = {}
    for file in weight_files(checkpoint):
        for name, stored in list_tensors(checkpoint, file).items():
            if name in tensors:
                raise stored.error(f"is also in {tensors[name].file}")
            tensors[name] = stored
    return tensors


@contextmanager
def _opened(checkpoint: Checkpoint, file: str) -> Generator[Any]:
    with _reading(checkpoint.label(file)), safe_open(checkpoint.path(file), "numpy", backend="pread") as reader:
        yield reader


@contextmanager
def _reading(label: str) -> Generator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{label}: damaged, or not downloaded in full: {error}") from error
