"""Evaluate, calibrate and fine-tune a model, and look inside it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnijax.research.evaluation import evaluate
    from omnijax.research.fitting import calibrate
    from omnijax.research.held import prefill
    from omnijax.research.inspection import hidden_states, tree
    from omnijax.research.pure import forward, pack, params
    from omnijax.research.recipe import Recipe
    from omnijax.research.training import train

__all__ = ["Recipe", "calibrate", "evaluate", "forward", "hidden_states", "pack", "params", "prefill", "train", "tree"]

# Imported on first use: jax takes seconds, and `omnijax --help` does not need it.
_HOMES = {
    "Recipe": "recipe",
    "calibrate": "fitting",
    "evaluate": "evaluation",
    "forward": "pure",
    "hidden_states": "inspection",
    "pack": "pure",
    "params": "pure",
    "prefill": "held",
    "train": "training",
    "tree": "inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'omnijax.research' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
