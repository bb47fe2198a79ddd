"""What makes a model the same model: its weights, and how it answers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from omnijax.calibration import Calibration, Fingerprint, log_probabilities
from omnijax.errors import OmnijaxError

if TYPE_CHECKING:
    from omnijax.loaded import LoadedModel
    from omnijax.runner import Runner

PROBES = {
    "choice": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "delivery": "Parcels"}},
    "noul": {"type": "noul", "instructions": "Is it late?"},
    "score": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "high"]},
}
PROBE_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
"""In log-probability: what rounding on another machine may do."""


class Identity(msgspec.Struct, frozen=True):
    name: str
    weights: str
    dtype: str
    calibration: Calibration | None
    probes: dict[str, list[float]]
    """The answers to a fixed request. They change with the tokenizer, the prompts and the model's own settings."""
    fingerprint: Fingerprint | None = None
    """A calibration that is fitted to the results takes this over. The first release did not record it."""
    revision: str | None = None
    base_revision: str | None = None
    """These commits on the hub are only a record: a run may go on with the same weights from another."""

    @classmethod
    def of(cls, runner: "Runner") -> "Identity":
        bodies = [{"state": "The parcel has not come.", "questions": {kind: probe}} for kind, probe in PROBES.items()]
        outcomes = dict(zip(PROBES, runner.stream(bodies), strict=True))
        runner.engine.forget()
        probes = {
            kind: log_probabilities(outcome["answers"][kind]).tolist()
            for kind, outcome in outcomes.items()
            if not isinstance(outcome, OmnijaxError)
        }
        weights, dtype = weights_digest(runner.loaded), np.dtype(runner.numerics.dtype).name
        commits = runner.loaded.revision, runner.loaded.base_revision
        return cls(runner.name, weights, dtype, runner.calibration, probes, runner.fingerprint, *commits)

    @property
    def orders(self) -> int | str:
        return self.fingerprint.orders if self.fingerprint else 1

    def difference(self, earlier: "Identity") -> str | None:
        if self.name != earlier.name:
            return f"it was {earlier.name}, and is {self.name}"
        if self.dtype != earlier.dtype:
            return f"it ran in {earlier.dtype}, and runs in {self.dtype}"
        if self.weights != earlier.weights:
            return "its weights, or the precision in which they are kept, are not the same"
        if self.calibration != earlier.calibration:
            return "its calibration is not the same"
        if self.orders != earlier.orders:
            return f"it ran with --orders {earlier.orders}, and runs with {self.orders}"
        for kind in self.probes.keys() & earlier.probes.keys():
            if not np.allclose(self.probes[kind], earlier.probes[kind], rtol=0, atol=PROBE_TOLERANCE[self.dtype]):
                return "it answers differently: its tokenizer, prompts, settings or --readout are not the same"
        return None


def weights_digest(loaded: "LoadedModel") -> str:
    import jax
    from flax import nnx

    from omnijax.checkpoints.digests import exact_digest

    def digest(decoders: Mapping[str | None, nnx.Module]) -> str:
        modules = [*decoders.values(), *loaded.towers.values(), loaded.family.head]
        arrays = [array for module in modules if module is not None for array in jax.tree.leaves(nnx.state(module))]
        return exact_digest({id(array): array for array in arrays}.values())  # Adapters share their base's arrays.

    return loaded.decoders.borrow(digest)
