"""A catalogue lists the server's models, and finds the one that a request names."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import UNSET

from omnijax.errors import OmnijaxError
from omnijax.protocol.parse import MODEL_ALIASES, check_model
from omnijax.protocol.request import Json, Request
from omnijax.protocol.values import quoted
from serving.http.schemas import ModelEntry, ModelList, OpenAIModelEntry

if TYPE_CHECKING:
    from omnijax.decider import Decider


class Catalogue:
    def __init__(self, deciders: Sequence["Decider"], aliases: Mapping[str, str | None]) -> None:
        """The first model is the default. `aliases` maps a further name to a model's, or to None for the default."""
        self.default = deciders[0]
        self.deciders = named = {decider.name: decider for decider in deciders}
        if len(named) < len(deciders):
            raise OmnijaxError(f"--add-model: {quoted(self.default.name)} is the name of the first model")
        for alias, name in aliases.items():
            if alias in named and named[alias] is not named.get(name or self.default.name):
                raise OmnijaxError(f"--alias: {quoted(alias)} is the name of another model")
            if name is not None and name not in named:
                raise OmnijaxError(f"--alias: no model is named {quoted(name)}; there are {', '.join(named)}")
        given = {alias: named[name or self.default.name] for alias, name in aliases.items()}
        self._listed = named | dict.fromkeys(MODEL_ALIASES, self.default) | given | named
        self._known = named | dict.fromkeys(self.default.aliases, self.default) | self._listed

    @cached_property
    def heads_run_on_host(self) -> bool:
        """A large head would run on the GPU in the engine's process, and wait there for the packs in flight."""
        return all(decider.run_head.is_small for decider in self.deciders.values())

    def parse(self, body: Json, attachments: Mapping[str, bytes]) -> tuple["Decider", Request]:
        """Check a decoded body for the model that it names. It loses that field."""
        decider = self.default
        if isinstance(body, dict):
            check_model(name := body.pop("model", None), self._known)
            decider = self._known.get(name, decider)
        return decider, decider.parse(body, attachments)

    def listing(self) -> ModelList:
        entries = [
            _entry(model) if name == model.name else ModelEntry(name, f"An alias of {model.name}.", model.release_date)
            for name, model in self._listed.items()
        ]
        return ModelList(entries, [OpenAIModelEntry(entry.name) for entry in entries])


def _entry(model: "Decider") -> ModelEntry:
    dialect = model.dialect
    images = "required" if dialect.needs_image else "optional" if dialect.sees_images else "refused"
    return ModelEntry(
        model.name,
        model.description,
        model.release_date,
        list(dialect.question_types),
        images,
        model.revision or UNSET,
        model.base_revision or UNSET,
    )
