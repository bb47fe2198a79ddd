"""Read a checkpoint's tokenizer, and keep its control tokens apart so that no text can spell one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import msgspec
import numpy as np
import tokenizers
from jaxtyping import Int

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.errors import CheckpointError, RequestError

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

NORMALISERS = ("Sequence", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Replace")
"""These treat a stretch of a prompt as they would the whole. One that adds or strips text at its ends does not."""
WORD_END = re.compile(r'(?<=[^\W_])(?=[ \n,.:;"，。、])')
"""Byte-level tokenizers start a new piece here whatever comes before or after, so text can be encoded in parts."""
PROBE = 'A line, "quoted": 1234.5; x_1\n\n  it\'s {"a":[10,2]} e\u0301 naïve 東京、晴れ。 one of the\nend. '
PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(byte for byte in range(256) if byte not in PRINTABLE)
}
"""A byte-level vocabulary writes each byte as one printable character."""

Ids = Int[np.ndarray, " tokens"]


@dataclass(frozen=True)
class Control:
    """A control is one of the tokenizer's added tokens. Only a family or its chat template can place one."""

    id: int
    strips_before: bool = False
    strips_after: bool = False
    following: tuple[int, ...] = ()
    """These ids come after it. They are a template's text, up to its last control, encoded ahead."""


class AddedToken(msgspec.Struct):
    content: str
    id: int = -1
    lstrip: bool = False
    rstrip: bool = False


class ConfigFile(msgspec.Struct):
    added_tokens_decoder: dict[str, AddedToken] = {}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int, *, split_pattern: str | None = None) -> None:
        """`vocabulary` is the number of rows in the model's table; `split_pattern` replaces the file's own."""
        self.checkpoint, self.vocabulary = checkpoint, vocabulary
        text = checkpoint.text(TOKENIZER)
        try:
            # The vocabulary stays raw: as Python objects it would take seconds and hundreds of megabytes.
            file: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            added = msgspec.json.decode(file.get("added_tokens", b"[]"), type=list[AddedToken])
            normaliser = msgspec.json.decode(file.get("normalizer", b"null"))
            for kind in (step.get("type") for step in _steps(normaliser)):
                if kind not in NORMALISERS:
                    checkpoint.refuse(TOKENIZER, f"the normalizer {kind!r} is not implemented")
            splitter = msgspec.json.decode(file.get("pre_tokenizer", b"null"))
            if split_pattern:
                splitter = _byte_level_splitter(split_pattern)
            self._space_first = _stop_prefixing(splitter)
            file |= {"added_tokens": [], "pre_tokenizer": splitter, "truncation": None, "padding": None}
            file |= {"post_processor": None}
            plain: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(file).decode())
            # transformers needs a version before 1, in which a tokenizer is ready as it is.
            self._plain = plain if tokenizers.__version__.startswith("0.") else plain.compile()
        except CheckpointError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise checkpoint.error(TOKENIZER, f"not a usable tokenizer: {error}") from error
        self._normalises = normaliser is not None
        self._byte_level = any(step.get("type") == "ByteLevel" for step in _steps(splitter))
        pieces = [token for piece in WORD_END.split(PROBE) for token in self.encode(piece)]
        self.cuts_at_word_ends = self._byte_level and pieces == list(self.encode(PROBE))

        self.controls = {token.content: Control(token.id, token.lstrip, token.rstrip) for token in added}
        if checkpoint.has(TOKENIZER_CONFIG):
            for number, token in checkpoint.read(TOKENIZER_CONFIG, ConfigFile).added_tokens_decoder.items():
                if number.isdecimal():
                    self.controls.setdefault(token.content, Control(int(number), token.lstrip, token.rstrip))
        if (size := self._plain.get_vocab_size()) > vocabulary:
            raise checkpoint.error(TOKENIZER, f"has {size:,} tokens, but the model has only {vocabulary:,}")

    def control(self, spelling: str) -> Control:
        control = self.controls.get(spelling)
        if control is None or not 0 <= control.id < self.vocabulary:
            raise self.checkpoint.error(TOKENIZER, f"the model has no token {spelling}, which its prompts need")
        return control

    def add_control(self, spelling: str) -> Control:
        """Add a control token under the next free id, unless the tokenizer already has it."""
        last = max([self._plain.get_vocab_size() - 1, *(control.id for control in self.controls.values())])
        self.controls.setdefault(spelling, Control(last + 1))
        return self.control(spelling)

    def markup(self, literal: str) -> tuple[str | Control, ...]:
        """Cut a template's own text at its control tokens. Never give it a caller's text."""
        spellings = sorted(filter(None, self.controls), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, spellings))})", literal) if spellings else [literal]
        return tuple(self.control(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece)

    def encode(self, text: str, *, starts_row: bool = False) -> Ids:
        """Encode `text` as plain text, even where it spells a control token."""
        if starts_row and self._space_first and text and not text.startswith(" "):
            text = f" {text}"
        try:
            return np.array(self._plain.encode(text, add_special_tokens=False).ids, np.int32)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A panic in the library is no `Exception`.
            hint = "does it hold a very long run of one kind of character?"
            raise RequestError(f"the model's tokenizer cannot read the text ({str(error)[:200]}): {hint}") from error

    def label_ids(self, labels: Sequence[str]) -> tuple[int, ...]:
        """Give the one token of each answer label, such as "A" or "Yes", encoded alone."""
        encoded = [self.encode(label, starts_row=True) for label in labels]
        for label, ids in zip(labels, encoded, strict=True):
            if len(ids) != 1:
                raise self.checkpoint.error(TOKENIZER, f"the label {label!r} is {len(ids)} tokens, and must be one")
        return tuple(int(ids[0]) for ids in encoded)

    def spell(self, ids: Ids) -> list[bytes]:
        """Give each token's bytes."""
        controls = {control.id: spelling.encode() for spelling, control in self.controls.items()}
        plain = (
            bytes(map(BYTE_OF.__getitem__, name)) if self._byte_level else name.replace("▁", " ").encode()
            for name in map(self._plain.id_to_token, [token for token in ids.tolist() if token not in controls])
        )
        return [controls[token] if token in controls else next(plain) for token in ids.tolist()]

    def count_within(self, ids: Ids, start: str) -> int:
        """Count the tokens that lie wholly within `start`, the beginning of their text. Byte-level counts are exact."""
        length = len(start.encode()) if self._byte_level else len(start)
        # Python's own normalising would take minutes over a long run of combining marks.
        if self._normalises and not start.isascii():
            length = sum(self._lengths(self.encode(start)))
        return len([*takewhile(length.__ge__, accumulate(self._lengths(ids)))])

    def _lengths(self, ids: Ids) -> Iterator[int]:
        return map(len, map(self._plain.id_to_token, ids.tolist()))


def _steps(component: Any) -> Iterator[dict[str, Any]]:
    if isinstance(component, dict):
        yield component
        for step in component.get("pretokenizers") or component.get("normalizers") or ():
            yield from _steps(step)


def _stop_prefixing(splitter: Any) -> bool:
    """SentencePiece puts a space before a row's first text only, but here each stretch is encoded as if first."""
    steps = [step for step in _steps(splitter) if step.get("prepend_scheme") == "first"]
    for step in steps:
        step["prepend_scheme"] = "never"
    return bool(steps)


def _byte_level_splitter(pattern: str) -> dict[str, Any]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level]}
