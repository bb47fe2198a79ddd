"""A family writes a prompt as a list of parts, and this module encodes them as tokens.

Text is only ever text: control tokens and pictures are parts of their own. The text between two of them is a
stretch, and gets the ids that it would get if encoded whole, because tokens merge across the joins of its parts.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np

from omnijax.engine.rows import Picture
from omnijax.errors import TooManyTokensError
from omnijax.limits import Limits
from omnijax.prompts.budget import Budget, check_rows
from omnijax.prompts.tokenizer import WORD_END, Control, Ids, Tokenizer
from omnijax.protocol.request import Json, Question

LONG_TEXT = 256
"""If a part has this many characters or more, its inside is encoded once for all the rows of a request."""
LONGEST_TOKEN = 256
"""No token has more characters than this, so a hopelessly long text can be refused unread."""
SUSPECT_CHARACTERS = 8
"""A prompt with more characters than this for each token that it may have is first counted piece by piece."""
PIECE = 2**15
TOKENS_FROM_A_CUT = 16
"""A piece of text is taken to have up to this many tokens more than it would have within the whole."""
NO_IDS = np.empty(0, np.int32)
PICTURE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")


class Mark(Flag):
    """A mark names a point in a prompt. It adds no token, and stands for the number of tokens that end by there."""

    POSITION = auto()
    """List the point in `Prompt.marks`."""
    KEEP = auto()
    """List the point in `Prompt.keep_at`, because later requests are likely to start with what comes before it."""
    CUT = auto()
    """Encode the text on each side of the point apart. It does not combine with the other marks."""


MARK = Mark.POSITION | Mark.KEEP
Part = str | Control | Picture | Mark


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Ids
    marks: tuple[int, ...]
    pictures: tuple[tuple[int, Picture], ...]
    hints: tuple[int, ...]

    @property
    def last(self) -> int:
        return len(self.tokens) - 1

    @property
    def keep_at(self) -> tuple[int, ...]:
        """Give the points that are marked `KEEP`, in the form of `Row.keep_at`."""
        return tuple(sorted({hint for hint in self.hints if 0 < hint < len(self.tokens)}))


def as_text(value: Json, *, sort_keys: bool = False) -> str:
    """Give a string as it is, and anything else as Python spells its JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=sort_keys)


def stripped(parts: Iterable[Part], *, start: bool = True, end: bool = True) -> list[Part]:
    """Give what `str.strip` would leave of the parts if they were one string."""
    parts = list(parts)
    forwards, backwards = range(len(parts) * start), range(len(parts) * end)[::-1]
    for indices, strip in ((forwards, str.lstrip), (backwards, str.rstrip)):
        for index in indices:
            part = parts[index]
            if isinstance(part, str):
                part = parts[index] = strip(part)
            if part != "" and not isinstance(part, Mark):
                break
    return parts


class Encoder:
    """An encoder serves the prompts of one request, and raises as soon as they are too long."""

    def __init__(self, tokenizer: Tokenizer, row_tokens: int, limits: Limits) -> None:
        self.tokenizer, self.row_tokens, self.limits = tokenizer, row_tokens, limits
        self._budget = Budget(limits)
        self._stretches: dict[tuple[str, bool], Ids] = {}
        self._insides: dict[str, tuple[str, Ids, str] | None] = {}
        self._fewest: dict[str, int] = {}

    @property
    def total(self) -> int:
        """Count the tokens in all rows so far."""
        return self._budget.tokens

    def expect(self, rows: int) -> None:
        """Refuse at once a request that will have too many rows."""
        check_rows(rows, self.limits)

    def expect_length(self, tokens: int) -> None:
        """Refuse at once a request whose one row, for all its questions, will have at least so many tokens."""
        self._check_length(tokens, None, exactly=False)

    def row(self, parts: Iterable[Part], question: Question | None) -> Prompt:
        """`question` is None for a row that holds all of them."""
        return self._counted(self.prompt(parts, question), (), question)

    def branch(self, stem: Prompt, parts: Iterable[Part], question: Question) -> Prompt:
        """Make a row that goes on from `stem` with text that is encoded apart from it."""
        return self._counted(stem, (self.prompt(parts, question, starts_row=False).tokens,), question)

    def _counted(self, stem: Prompt, more: tuple[Ids, ...], question: Question | None) -> Prompt:
        """The budget sorts rows as bytes, so the row's array is a view of those."""
        row = bytearray().join([stem.tokens.data, *(ids.data for ids in more)])
        tokens = np.frombuffer(row, np.int32)
        self._check_length(len(tokens), question)
        self._budget.add(row)
        return Prompt(tokens, stem.marks, stem.pictures, stem.hints)

    def prompt(self, parts: Iterable[Part], question: Question | None, *, starts_row: bool = True) -> Prompt:
        """Encode the parts without counting them as a row, as a stem for `branch`."""
        parts = _strip_around_controls(_with_short_texts_joined(parts))
        self._check_length(self._fewest_tokens(parts), question, exactly=False)
        writer = _Writer(self.tokenizer, starts_row, self._stretches)
        for part in parts:
            if isinstance(part, str):
                self._write_text(writer, part)
            elif isinstance(part, Control):
                writer.add((part.id, *part.following))
            elif isinstance(part, Picture):
                start, pad, end = (self.tokenizer.control(spelling).id for spelling in PICTURE_TOKENS)
                writer.add([start])
                writer.pictures.append((writer.length, part))
                writer.add(np.full(part.token_count, pad, np.int32))
                writer.add([end])
            elif part is Mark.CUT:
                writer.add([])
            else:
                writer.text_marks.append((len(writer.text), part))
        writer.add([])
        self._check_length(writer.length, question)
        marks = tuple([at for at, mark in writer.marks if mark is not Mark.KEEP])
        hints = tuple([at for at, mark in writer.marks if mark is not Mark.POSITION])
        return Prompt(np.concatenate(writer.chunks, dtype=np.int32), marks, tuple(writer.pictures), hints)

    def _fewest_tokens(self, parts: Sequence[Part]) -> int:
        """Bound a prompt's length from below, without encoding much more than a row may hold."""
        texts = [part for part in parts if isinstance(part, str)]
        characters = sum(map(len, texts))
        fewest = sum(part.token_count for part in parts if isinstance(part, Picture))
        if not SUSPECT_CHARACTERS * self.row_tokens < characters <= LONGEST_TOKEN * self.row_tokens:
            return fewest + characters // LONGEST_TOKEN
        for piece in (text[start : start + PIECE] for text in texts for start in range(0, len(text), PIECE)):
            if piece not in self._fewest:
                self._fewest[piece] = max(len(self.tokenizer.encode(piece)) - TOKENS_FROM_A_CUT, 0)
            if (fewest := fewest + self._fewest[piece]) > self.row_tokens:
                break
        return fewest

    def _write_text(self, writer: "_Writer", text: str) -> None:
        if len(text) >= LONG_TEXT and self.tokenizer.cuts_at_word_ends:
            if text not in self._insides:
                self._insides[text] = self._encode_inside(text)
            if cut := self._insides[text]:
                head, inside, text = cut
                writer.text += head
                writer.add(inside)
        writer.text += text

    def _encode_inside(self, text: str) -> tuple[str, Ids, str] | None:
        """Give the first word, the ids of the middle, which no neighbouring part can change, and the last words."""
        if not (first := WORD_END.search(text)):
            return None
        reach = 32
        while not (last := WORD_END.search(text, max(first.start(), len(text) - reach))):
            reach *= 4
        return text[: first.start()], self.tokenizer.encode(text[first.start() : last.start()]), text[last.start() :]

    def _check_length(self, length: int, question: Question | None, *, exactly: bool = True) -> None:
        if length <= self.row_tokens:
            return
        count, limit = (
            f"{length:,}" if exactly else f"at least {length:,}",
            f"this model's limit of {self.row_tokens:,}",
        )
        if self.row_tokens == self.limits.row_tokens:
            limit = self.limits.describe("row_tokens")
        asked, path = ("this question", question.path()) if question else ("all the questions", ("questions",))
        raise TooManyTokensError(f"the state and {asked} make a prompt of {count} tokens, over {limit}", path)


def encoded_ahead(markup: Sequence[str | Control], tokenizer: Tokenizer) -> tuple[Part, ...]:
    """Join all from the first control to the last into one part, since no neighbouring text can change its ids."""
    controls = [(index, part) for index, part in enumerate(markup) if isinstance(part, Control)]
    if not controls:
        return tuple(markup)
    (start, first), (end, last) = controls[0], controls[-1]
    _, *following = Encoder(tokenizer, sys.maxsize, Limits()).prompt(markup[start : end + 1], None).tokens.tolist()
    joined = Control(first.id, first.strips_before, last.strips_after, tuple(following))
    return *markup[:start], joined, *markup[end + 1 :]


class _Writer:
    """A writer collects the ids of one prompt, and holds text back until its stretch ends."""

    def __init__(self, tokenizer: Tokenizer, starts_row: bool, known: dict[tuple[str, bool], Ids]) -> None:
        """`known` holds the stretches that the request's earlier rows encoded, since the template's recur in each."""
        self.tokenizer, self.starts_row, self.known = tokenizer, starts_row, known
        self.chunks: list[Sequence[int] | Ids] = [NO_IDS]
        self.length = 0
        self.marks: list[tuple[int, Mark]] = []
        self.pictures: list[tuple[int, Picture]] = []
        self.text = ""
        self.text_marks: list[tuple[int, Mark]] = []

    def add(self, ids: Sequence[int] | Ids) -> None:
        """End the stretch, and append `ids` after it."""
        stretch = NO_IDS
        if self.text:
            key = self.text, self.starts_row and not self.length
            if (stretch := self.known.get(key)) is None:
                stretch = self.known[key] = self.tokenizer.encode(self.text, starts_row=key[1])
        for end, mark in self.text_marks:
            within = self.tokenizer.count_within(stretch, self.text[:end]) if 0 < end < len(self.text) else 0
            self.marks.append((self.length + (len(stretch) if end == len(self.text) else within), mark))
        self.chunks += (stretch, ids) if len(ids) else (stretch,)
        self.length += len(stretch) + len(ids)
        self.text, self.text_marks = "", []


def _with_short_texts_joined(parts: Iterable[Part]) -> list[Part]:
    """A list of options is many tiny parts. A long text stays a part, so that other rows find it encoded."""
    joined: list[Part] = []
    text = ""
    for part in parts:
        if type(part) is str and len(part) < LONG_TEXT:
            text += part
        else:
            joined += (text, part) if text else (part,)
            text = ""
    return [*joined, text] if text else joined


def _strip_around_controls(parts: list[Part]) -> list[Part]:
    for index, part in enumerate(parts):
        if isinstance(part, Control):
            if part.strips_before:
                parts[:index] = stripped(parts[:index], start=False)
            if part.strips_after:
                parts[index + 1 :] = stripped(parts[index + 1 :], end=False)
    return parts
