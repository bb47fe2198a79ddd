"""PyTorch's `.pt` files, read without PyTorch and without running anything that they name.

A `.pt` file is a zip archive of raw storages and one pickle. `pickletools` only parses the pickle; the few
instructions that a saved tensor needs are carried out here, so no name in the file is ever imported or called.
"""

import math
import pickletools
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.checkpoints.tensors import Stored

BARE = "tensor"
"""The name given to a tensor that was saved on its own."""
LARGEST_PICKLE = 2**22

STORAGES = {
    "torch FloatStorage": np.float32,
    "torch DoubleStorage": np.float64,
    "torch HalfStorage": np.float16,
    "torch BFloat16Storage": ml_dtypes.bfloat16,
}
ORDERED_DICT = "collections OrderedDict"
TENSOR = "torch._utils _rebuild_tensor_v2"
PARAMETER = "torch._utils _rebuild_parameter"

LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE"}
MAKERS: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_DICT": dict,
}
SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
ARCHIVE_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
PICKLE_FAULTS = (ValueError, TypeError, LookupError, OverflowError)


@dataclass(frozen=True)
class Global:
    """Stands for a name on the allowed list."""

    name: str


def list_pickled(checkpoint: Checkpoint, file: str) -> dict[str, Stored]:
    """The tensors of a state dict, or one tensor under the name `BARE`."""
    path = checkpoint.path(file)
    try:
        with zipfile.ZipFile(path) as archive:
            content = _Reader(archive, path.stat().st_size).run()
    except (*ARCHIVE_FAULTS, *PICKLE_FAULTS) as error:
        raise checkpoint.error(file, f"not a readable file of PyTorch tensors: {error}") from error
    tensors = content if isinstance(content, dict) else {BARE: content}
    if not all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        raise checkpoint.error(file, "holds something other than a tensor or a state dict")
    return {name: Stored(checkpoint.label(file), name, tensor.shape, tensor.copy) for name, tensor in tensors.items()}


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self.archive = archive
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(pickles) != 1:
            raise ValueError("it needs exactly one data.pkl")
        self.top = pickles[0].removesuffix("data.pkl")
        members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("its members are compressed")
        if sum(member.file_size for member in members) > size:
            raise ValueError("its members claim more bytes than it has")
        if f"{self.top}byteorder" in archive.namelist() and archive.read(f"{self.top}byteorder") != b"little":
            raise ValueError("it is not little-endian")
        self.storages: dict[str, bytes] = {}
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        program = self.archive.read(f"{self.top}data.pkl")
        if len(program) > LARGEST_PICKLE:
            raise ValueError(f"its pickle has {len(program):,} bytes")
        for opcode, argument, _ in pickletools.genops(program):
            self.step(opcode.name, argument)
        return self.stack.pop()

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in LITERALS:
            stack.append(argument)
        elif name in MAKERS:
            stack.append(MAKERS[name]())
        elif name == "MARK":
            self.marks.append(len(stack))
        elif name == "TUPLE" or name in SHORT_TUPLES:
            stack.append(tuple(self.pop(SHORT_TUPLES.get(name))))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self.memo[argument])
        elif name in ("SETITEM", "SETITEMS"):
            items = self.pop(2 if name == "SETITEM" else None)
            if not isinstance(stack[-1], dict) or not all(isinstance(key, str) for key in items[::2]):
                raise ValueError("it sets items of something other than a state dict")
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_allowed(argument or " ".join(self.pop(2))))
        elif name == "BINPERSID":
            stack.append(self.storage(*stack.pop()))
        elif name == "REDUCE":
            stack.append(_rebuild(*self.pop(2)))
        elif name == "BUILD":  # a state dict's `_metadata`
            stack.pop()
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the pickle instruction {name}, which tensors do not need")

    def pop(self, count: int | None) -> list[Any]:
        """The last `count` items, or all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its pickle is cut short")
        items, self.stack[start:] = self.stack[start:], []
        return items

    def storage(self, _kind: Any, tag: Any, key: Any, _device: Any, _count: Any) -> np.ndarray:
        if not isinstance(tag, Global) or tag.name not in STORAGES or not isinstance(key, str):
            raise ValueError("it refers to something other than a storage of floats")
        if key not in self.storages:
            self.storages[key] = self.archive.read(f"{self.top}data/{key}")
        return np.frombuffer(self.storages[key], STORAGES[tag.name])


def _allowed(name: str) -> Global:
    if name not in (ORDERED_DICT, TENSOR, PARAMETER, *STORAGES):
        raise ValueError(f"it names {name.replace(' ', '.')!r:.100}, and only plain float tensors are read")
    return Global(name)


def _rebuild(function: Any, arguments: Any) -> Any:
    name = function.name if isinstance(function, Global) and isinstance(arguments, tuple) else None
    if name == ORDERED_DICT and not arguments:
        return {}
    if name == PARAMETER:
        return arguments[0]
    if name == TENSOR:
        return _view(*arguments[:4])
    raise ValueError("it calls something that does not make a tensor")


def _view(storage: Any, offset: Any, shape: Any, strides: Any) -> np.ndarray:
    if not (isinstance(storage, np.ndarray) and storage.ndim == 1 and storage.flags.c_contiguous):
        raise ValueError("a tensor has no storage")
    if not (isinstance(shape, tuple) and isinstance(strides, tuple) and len(shape) == len(strides) <= 8):
        raise ValueError("a tensor's shape and strides do not match")
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's offset, shape or strides are not counts")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) > len(storage) or (all(shape) and last >= len(storage)):
        raise ValueError("a tensor reaches outside its storage")
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(storage[offset:], shape, byte_strides, writeable=False)
