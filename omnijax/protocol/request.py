"""A family receives a checked request in these types."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image

Json = Any
FieldPath = tuple[str | int, ...]
"""A path leads from the top of a request to one of its fields."""
QuestionType = Literal["choice", "noul", "score"]
QUESTION_TYPES: tuple[QuestionType, ...] = ("choice", "noul", "score")
Orders = int | Literal["all"]
"""A choice is averaged over so many orders of its options."""


@dataclass(frozen=True)
class Question:
    name: str
    type: QuestionType
    instructions: Json
    """The instructions are None when they are absent or null."""
    options: Mapping[str, Json]
    """This maps each answer key to its description or None, in the order of the answer.

    A choice has the caller's labels, a score `"0"`, `"1"`, …, and a noul always `"false"`, then `"true"`.
    """
    extra: Mapping[str, Json] = field(default_factory=dict)
    """These fields are outside the protocol and unchecked: a family checks those that it knows."""
    rotation_of: str | None = None
    """If this is one of several orders of a caller's question, that question has this name."""

    @property
    def asked_as(self) -> str:
        return self.name if self.rotation_of is None else self.rotation_of

    def path(self, *fields: str | int) -> FieldPath:
        """Return the path to one of this question's fields, for a `RequestError`."""
        return ("questions", self.asked_as, self.type, *fields)


@dataclass(frozen=True)
class RequestImage:
    """Only its header has been read, so that a request can be refused before anything is decoded."""

    size: tuple[int, int]
    """These are its width and height in the file. They change places if it has to be turned upright."""
    decode: Callable[[], Image]
    placeholder: str | None
    """If the image came as an asset, this text stands for it in the state or the questions."""
    path: FieldPath
    format: str | None = None
    """This is Pillow's name for the kind of its file, if it came as one."""

    @property
    def pixels(self) -> Image:
        """Decode it, each time, to 8-bit RGB as a person sees it: upright, and over white."""
        return self.decode()


@dataclass(frozen=True)
class Request:
    state: Json
    """Images in `state.image` or `state.images` have been taken out. The state is None if it held nothing else."""
    questions: tuple[Question, ...]
    images: tuple[RequestImage, ...] = ()
    """The state's images come first, then those of `images`, then those of `assets`."""
    extra: Mapping[str, Json] = field(default_factory=dict)
    """These top-level fields are outside the protocol, and unchecked."""


@dataclass(frozen=True)
class Dialect:
    """A dialect says what a family accepts, where that differs from the protocol."""

    question_types: tuple[QuestionType, ...] = QUESTION_TYPES
    sees_images: bool = False
    """If this is false, a data URL in the state stays text, and `images` and `assets` are refused."""
    any_json: bool = False
    """If this is true, bare numbers and booleans count as content, and a noul needs no text."""
    state_required: bool = True
    respell: Callable[[str, dict[str, Json]], dict[str, Json]] | None = None
    """This rewrites a named question from the family's own spelling into the protocol's, before it is checked."""
    most_listed: float = math.inf
    """Up to this many options of a choice are listed in the caller's order. The order of more cannot matter."""
    needs_image: bool = False
    """If this is true, the family refuses a request without an image. `/v1/models` tells callers so."""
    unsent_outcomes: Mapping[str, str] = field(default_factory=dict)
    """A noul's outcome that is left out gets this description. One that is sent as null stays without any."""
