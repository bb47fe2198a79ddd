"""Write a loaded model of any family as a checkpoint, and take the fingerprint by which a calibration knows it."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from msgspec.structs import replace

from omnijax.calibration import Calibration, Fingerprint
from omnijax.checkpoints.digests import rounded_digest
from omnijax.checkpoints.saved.base import NEW_TOKENS, base_digest, in_backbone
from omnijax.checkpoints.saved.folder import About, SavedAdapter, write
from omnijax.checkpoints.saved.modules import named_arrays
from omnijax.loaded import LoadedModel
from omnijax.model.decoder import Decoder
from omnijax.settings import Settings

logger = logging.getLogger(__name__)


def save_model(model: LoadedModel, folder: str | Path, *, adapter_only: bool = False) -> None:
    """With `adapter_only` the backbone is left out, and the checkpoint names the base in which it is found."""
    source = model.source
    assert source, "only a model that was loaded from files can be saved"
    about = About(model.name, model.aliases, model.description, model.release_date, model.readout, model.calibrations)

    def save(decoders: Mapping[str | None, Decoder]) -> None:
        (adapters, arrays), base = _arrays(model, decoders), None
        if adapter_only:
            assert model.base
            decoder = next(iter(decoders.values()))
            base = replace(model.base, digest=base_digest(decoder))
            arrays = {name: array for name, array in arrays.items() if not in_backbone(name)}
            if base.new_tokens:
                arrays[NEW_TOKENS] = decoder.embed_tokens.weight[np.array(base.new_tokens)]
        write(Path(folder), about, adapters, source, arrays, base, None if base else model.decoders.quantize)

    model.decoders.borrow(save)


def fingerprint(model: LoadedModel, settings: Settings) -> Fingerprint:
    """This reads every weight, and gives the same for a model as published, as saved, and in either dtype."""

    def digest(decoders: Mapping[str | None, Decoder]) -> str:
        # Two devices may round to 8 bits differently, so those matrices do not count. Two whole layers still do.
        arrays = _arrays(model, decoders)[1]
        return rounded_digest({name: array for name, array in arrays.items() if ".weight." not in name})

    saved = msgspec.json.encode(model.calibrations, order="sorted")
    calibrations = hashlib.sha256(saved).hexdigest() if model.calibrations else None
    return Fingerprint(model.decoders.borrow(digest), calibrations=calibrations, **_how_it_is_read(model, settings))


def check_calibrations(model: LoadedModel, settings: Settings, own: Callable[[], Fingerprint]) -> None:
    """A calibration that is part of the model came with its weights, but flags may still change its answers."""
    for saved in model.calibrations:
        if saved.fingerprint:
            saved.check_model(model.name, partial(replace, saved.fingerprint, **_how_it_is_read(model, settings)))
    if isinstance(settings.calibration, Calibration):
        settings.calibration.check_model(model.name, own)
        if settings.calibration in model.calibrations:
            logger.warning("%s was saved with this calibration, so it is now applied twice: leave it out.", model.name)


def _how_it_is_read(model: LoadedModel, settings: Settings) -> dict[str, Any]:
    readout = getattr(model.family, "readout", None)
    return {"readout": readout, "orders": settings.orders, "quantize": model.decoders.quantize}


def _arrays(
    model: LoadedModel, decoders: Mapping[str | None, Decoder]
) -> tuple[list[SavedAdapter], dict[str, jax.Array]]:
    parts = {
        adapter: {"decoder": decoder, "tower": model.towers.get(adapter), "head": model.family.head}
        for adapter, decoder in decoders.items()
    }
    return named_arrays(
        {adapter: {root: part for root, part in own.items() if part is not None} for adapter, own in parts.items()}
    )
