"""Model families: how each one's files are recognised, its prompts written and its answers read."""

from omnijax.families.loading import LoadedModel, load_model

__all__ = ["LoadedModel", "load_model"]
