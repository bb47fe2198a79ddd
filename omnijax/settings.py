"""This is the one list of a model's settings. Each field is an argument of `omnijax.load` and a flag of the commands.

A field's docstring is its flag's help. `omnijax --help` imports this module, so it must not import jax.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal, get_args

from omnijax.calibration import Calibration
from omnijax.limits import Limits

Dtype = Literal["auto", "float32", "bfloat16"]
Quantize = Literal["int8"]
Readout = Literal["letters", "text"]
Kernels = Literal["auto", "pallas", "triton", "xla", "interpret"]
"""This repeats `pallas_kernels.Kernels`, because that package imports jax."""
DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class Settings:
    model: str | Path | None = None
    """Load this hub id, id@revision or folder, or "starter". Without it: OMNIJAX_MODEL, or else the default model."""
    base: str | Path | None = None
    """Use this base model (a hub id, id@revision or folder) in place of the one that an adapter names."""
    dtype: Dtype = "auto"
    """Keep weights and multiply matrices in this precision."""
    _: KW_ONLY
    revision: str | None = None
    """Load this branch, tag or commit of a model on the hub. Without it: the main branch."""
    quantize: Quantize | None = None
    """Keep most matrices in 8 bits, and multiply in them. It saves memory, and moves answers a little."""
    reuse: bool = True
    """Compute shared tokens once. Without reuse, every row runs whole and alone."""
    exact: bool = False
    """Give bit-identical answers whatever is shared or batched, at some cost in speed."""
    cache_mb: int | None = None
    """Keep this many MiB between requests; 0 keeps nothing. Without it: 1024, or up to half of a GPU's spare memory."""
    readout: Readout | None = None
    """Read a chat model's answer from its options' letters, or from their text."""
    orders: int | Literal["all"] = 1
    """Average each choice over this many orders of its options, or over "all" rotations. A request may override it."""
    calibration: Calibration | str | Path | None = None
    """Correct every probability with this file from `omnijax calibrate`."""
    kernels: Kernels = "auto"
    """Run the Pallas GPU kernels, only those of their Triton back end, or plain XLA."""
    tensor_parallel: int = 1
    """Split the model over this many devices. Without a GPU they are simulated, which is only good for testing."""
    limits: Limits = DEFAULT_LIMITS

    def __post_init__(self) -> None:
        for name, fault in self.faults():
            raise ValueError(f"{name} is {getattr(self, name)!r}; {fault}")
        if self.limits is None:  # `load` takes None for the default.
            object.__setattr__(self, "limits", DEFAULT_LIMITS)
        if isinstance(self.calibration, str | Path):  # A typo should not wait for the model.
            object.__setattr__(self, "calibration", Calibration.load(self.calibration))

    def faults(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each setting that is wrong, with what to do about it."""
        for name, kind in (("dtype", Dtype), ("quantize", Quantize), ("readout", Readout), ("kernels", Kernels)):
            value, choices = getattr(self, name), get_args(kind)
            if value not in choices and value != getattr(Settings, name):
                yield name, f"choose one of {', '.join(map(repr, choices))}"
        if self.orders != "all" and (type(self.orders) is not int or self.orders < 1):
            yield "orders", 'it must be 1 or more, or "all"'
        if self.cache_mb is not None and self.cache_mb < 0:
            yield "cache_mb", "it must be 0 or more"
        if self.tensor_parallel < 1:
            yield "tensor_parallel", "it must be 1 or more"
