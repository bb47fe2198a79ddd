"""Models of one base are siblings. The first to load reads the base's weights, and the others take its arrays."""

from collections.abc import Sequence
from pathlib import Path

import jax
from jax.typing import DTypeLike

from omnijax.checkpoints.saved.base import BaseModel
from omnijax.checkpoints.weights import Transfer, parameters
from omnijax.loaded import LoadedModel
from omnijax.model.layers import Lora

EMBEDDINGS = "decoder.embed_tokens.weight"


class Siblings:
    def __init__(self, base: BaseModel, beside: Sequence[LoadedModel]) -> None:
        """Find those of the models `beside` that were read from `base`."""
        models = [model for model in beside if model.base and _origin(model.base) == _origin(base)]
        self.decoders = models[0].decoders if models else None
        self.dtype: DTypeLike | None = None
        self._arrays: dict[str, jax.Array] = {}
        # Each is asked, since a model has only the parts that its family uses: it may lack the tower, for example.
        for model in models:
            arrays = _backbone_arrays(model)
            self.dtype = arrays[EMBEDDINGS].dtype
            if base.new_tokens or (model.base and model.base.new_tokens):
                del arrays[EMBEDDINGS]
            self._arrays |= arrays

    def supply(self, transfers: Sequence[Transfer]) -> list[Transfer]:
        """Fill the parameters that a sibling has, and give the transfers that remain."""
        remaining = []
        for transfer in transfers:
            if transfer.targets.keys() <= self._arrays.keys():
                for name, parameter in transfer.targets.items():
                    parameter.set_value(self._arrays[name])
            else:
                remaining.append(transfer)
        return remaining


def _origin(base: BaseModel) -> tuple[str | Path, str | None]:
    """A folder may go by several paths."""
    return base.location if base.revision else Path(base.location).resolve(), base.revision


def _backbone_arrays(model: LoadedModel) -> dict[str, jax.Array]:
    return model.decoders.borrow(
        lambda decoders: {
            f"{root}.{path}": parameter.get_value()
            for root, modules in (("decoder", decoders), ("tower", model.towers))
            for module in modules.values()
            for path, owner, parameter in parameters(module)
            if not isinstance(owner, Lora)
        }
    )
