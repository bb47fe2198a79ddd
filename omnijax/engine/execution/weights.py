"""Hold a model's decoders once: as they were published, or arranged for speed."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from omnijax.engine.execution.compiling import COMPILER_OPTIONS
from omnijax.engine.execution.flat import Flat
from omnijax.model.config import DecoderConfig
from omnijax.model.decoder import Decoder, DecoderLayer
from omnijax.model.eight_bits import EightBits
from omnijax.model.layers import Linear, Lora, SharedInput
from omnijax.model.matrices import TransposedParam
from omnijax.settings import Quantize
from pallas_kernels import Kernels
from pallas_kernels.matrix_product.api import wants_transposed
from pallas_kernels.matrix_product.operands import Scaled

T = TypeVar("T")


@dataclass(frozen=True)
class Weights:
    """These are a decoder's arrays as `continue_` takes them. No matrix is copied."""

    ends: Flat
    """The ends are the embedding, the final norm, and the output matrix unless that is the embedding."""
    blocks: tuple[Flat, ...]
    """Each holds a `Flat` for each of its layers."""
    output_table: Float[Array, "vocabulary width"]
    starts: tuple[int, ...]
    """The blocks begin at these layers."""

    @property
    def kinds(self) -> tuple[Flat, ...]:
        """Give one block for each program that they compile to. They differ only where an adapter leaves layers out."""
        return tuple({block.structure: block for block in self.blocks}.values())

    @classmethod
    def of(cls, decoder: Decoder, starts: tuple[int, ...], *, join_vectors: bool = False) -> "Weights":
        layers = Flat.each(decoder.layers)
        if join_vectors:  # Joined across layers, they would give each layer kernels of its own to compile.
            layers = [
                flat.with_vectors_joined(but=_read_by_kernels(layer))
                for flat, layer in zip(layers, decoder.layers, strict=True)
            ]
        blocks = tuple(Flat.each(layers[start:end] for start, end in pairwise((*starts, len(layers)))))
        ends = decoder.embed_tokens, decoder.norm, None if decoder.config.tied else decoder.lm_head
        return cls(Flat.of(ends), blocks, decoder.output_table, starts)


class Decoders(Mapping[str | None, Decoder]):
    """This maps adapters to decoders. They share the base's arrays, and whoever makes this gives up the modules to it.

    `weights` may rearrange them in place. Looking one up gives the published arrays, and since the caller may keep
    those, they are never rearranged again: the device must not hold the model twice.
    """

    def __init__(self, decoders: Mapping[str | None, Decoder], beside: "Decoders | None" = None) -> None:
        """`beside` are another model's decoders, whose published arrays these share. All are rearranged together."""
        self._decoders = dict(decoders)
        first = next(iter(decoders.values()))
        self.config: DecoderConfig = first.config
        self.quantize: Quantize | None = "int8" if _eight_bits(first) else None
        self._base = _Base() if beside is None else beside._base
        with self._base.lock:
            self._base.restore()
            self._base.decoders += self._decoders.values()

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._decoders)

    def __len__(self) -> int:
        return len(self._decoders)

    def __contains__(self, adapter: object) -> bool:
        return adapter in self._decoders

    def __getitem__(self, adapter: str | None) -> Decoder:
        with self._base.lock:
            self._base.restore()
            self._base.lent = True
            return self._decoders[adapter]

    def borrow(self, work: Callable[[Mapping[str | None, Decoder]], T]) -> T:
        """Give the published arrays to work that keeps none of them. Packs wait meanwhile.

        This is no context manager, since an interrupt could leave one suspended with the lock in hand.
        """
        with self._base.lock:
            self._base.restore()
            return work(self._decoders)

    def weights(
        self,
        adapter: str | None,
        starts: tuple[int, ...],
        *,
        arranged: bool,
        merge: bool = True,
        kernels: Kernels = "xla",
    ) -> Weights:
        """`starts` are the first layers of the blocks.

        Arranging lays the matrices out as `kernels` like them. Without `merge`, it leaves every adapter apart.
        """
        with self._base.lock:
            return self._base.weights(self._decoders[adapter], starts, arranged=arranged, merge=merge, kernels=kernels)


class _Base:
    """This holds every decoder that is built on one base's arrays, of whichever model. Callers take `lock`."""

    def __init__(self) -> None:
        self.decoders: list[Decoder] = []
        self.lock = threading.RLock()
        self.lent = self._arranged = False
        self._merged: list[tuple[Linear, np.ndarray, Lora]] = []
        self._weights: dict[tuple[int, tuple[int, ...], bool], Weights] = {}

    def weights(
        self, decoder: Decoder, starts: tuple[int, ...], *, arranged: bool, merge: bool, kernels: Kernels
    ) -> Weights:
        if not arranged or (self._merged and not merge):
            self.restore()
        if arranged and not self.lent and not (self._arranged and self._weights):
            self._arrange(kernels, merge=merge)
        if (key := (id(decoder), starts, arranged)) not in self._weights:
            self._weights[key] = Weights.of(decoder, starts, join_vectors=arranged)
        return self._weights[key]

    def _arrange(self, kernels: Kernels, *, merge: bool) -> None:
        """This and `restore` go matrix by matrix, so they need little memory, and can go on after an interrupt.

        Nothing is merged into a matrix in 8 bits, since that would round it a second time.
        """
        self._weights.clear()
        self._arranged = True
        if merge and len(self.decoders) == 1:
            for (linear,) in self._twins(Linear):
                if linear.lora is not None and isinstance(linear.weight, nnx.Param):
                    self._merge(linear, linear.lora)
        for twins in self._twins(SharedInput):
            if apart := [module for module in twins if module.joined is None]:
                # Waiting keeps the parts from piling up beside the joined matrices.
                joined = jax.block_until_ready(_join([part.operand() for part in apart[0].alike()]))
                for module in twins:
                    module.join(joined)
        self._transpose(nnx.Param, TransposedParam, lambda matrix: wants_transposed(matrix, kernels))

    def _transpose(self, old: type, new: type, wanted: Callable[[Array], bool] = lambda _: True) -> None:
        """Turn each wanted matrix that is held as `old` the other way round, and hold it as `new`."""
        for kind, name in ((SharedInput, "joined"), (Linear, "weight")):
            for twins in self._twins(kind):
                left = [held.get_value() for module in twins if type(held := getattr(module, name)) is old]
                if left and wanted(left[0]):
                    turned = _transposed(left[0]).block_until_ready()
                    for module in twins:
                        setattr(module, name, new(turned))

    def _merge(self, linear: Linear, lora: Lora) -> None:
        """Rounding cannot be undone, so the base's own matrix moves to the host."""
        published, merged = np.asarray(linear.matrix()), _merged(linear.matrix(), lora)
        self._merged.append((linear, published, lora))
        linear.weight, linear.lora = nnx.Param(merged), None

    def restore(self) -> None:
        if not self._arranged:
            return
        self._weights.clear()
        self._transpose(TransposedParam, nnx.Param)
        for twins in self._twins(SharedInput):
            if joined := [module for module in twins if module.joined is not None]:
                widths = tuple(part.outputs for part in joined[0].alike())
                parts = jax.block_until_ready(_split(joined[0].operands()[0], widths))
                for module in twins:
                    module.split(parts)
        while self._merged:
            linear, published, lora = self._merged[-1]
            linear.weight, linear.lora = nnx.Param(jax.device_put(published).block_until_ready()), lora
            self._merged.pop()
        self._arranged = False

    def _twins(self, kind: type) -> list[tuple[Any, ...]]:
        """List each module of this kind with its counterparts under the other adapters."""
        found = [
            [module for _, module in nnx.iter_modules(decoder) if isinstance(module, kind)] for decoder in self.decoders
        ]
        return list(zip(*found, strict=True))


def _eight_bits(parent: nnx.Module) -> list[EightBits]:
    return [module for _, module in nnx.iter_modules(parent) if isinstance(module, EightBits)]


def _read_by_kernels(layer: DecoderLayer) -> list[Array]:
    """In 8 bits, kernels read these vectors, and would need a copy of each from a joined one."""
    scales = [module.scales for module in _eight_bits(layer)]
    gains = [layer.input_layernorm.weight, layer.post_attention_layernorm.weight] if scales else []
    return [vector.get_value() for vector in (*scales, *gains)]


@jax.jit
def _merged(weight: Float[Array, "inputs outputs"], lora: Lora) -> Float[Array, "inputs outputs"]:
    update = jnp.dot(lora.down[...] * lora.scale, lora.up[...], precision=lax.Precision.HIGHEST)
    return (weight.astype(jnp.float32) + update).astype(weight.dtype)


_transposed = jax.jit(jnp.transpose, compiler_options=COMPILER_OPTIONS)


@jax.jit
def _join(parts: list[Any]) -> Float[Array, "inputs outputs"] | Scaled:
    axis = _outputs_axis(parts[0])
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis), *parts)


@partial(jax.jit, static_argnames="widths")
def _split(joined: Float[Array, "inputs outputs"] | Scaled, widths: tuple[int, ...]) -> list[Any]:
    cuts = (
        partial(lax.slice_in_dim, start_index=start, limit_index=end, axis=_outputs_axis(joined))
        for start, end in pairwise(accumulate(widths, initial=0))
    )
    return [jax.tree.map(cut, joined) for cut in cuts]


def _outputs_axis(matrix: Array | Scaled) -> int:
    return 0 if isinstance(matrix, Scaled) else 1
