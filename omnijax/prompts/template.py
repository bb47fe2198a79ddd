"""A chat template is rendered once, in a sandbox and around a stand-in, so a caller's text never meets Jinja."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.prompts.encoder import MARK, Part, encoded_ahead, stripped
from omnijax.prompts.tokenizer import TOKENIZER_CONFIG, Tokenizer

TEMPLATE = "chat_template.jinja"
STAND_IN = "\ue000user text\ue000"
SPACE = "\u2003"
"""No template writes this white space itself, so it shows whether a template trims the user's turn."""
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")
THINK_TOKENS = ("<think>", "</think>")


@dataclass(frozen=True)
class Frame:
    """A frame is the text around a user's turn, up to where the assistant's reply starts."""

    before: tuple[Part, ...]
    after: tuple[Part, ...]
    trims_start: bool = True
    trims_end: bool = True

    def around(self, turn: Iterable[Part]) -> list[Part]:
        return [*self.before, *stripped(turn, start=self.trims_start, end=self.trims_end), *self.after]


def qwen_frame(tokenizer: Tokenizer, *, system: str | None = None, thinking: bool = False) -> Frame:
    """Make Qwen's frame without a template. With `system`, the prompt's first mark is where the user's turn starts."""
    for spelling in (*CHAT_TOKENS, *THINK_TOKENS):
        tokenizer.control(spelling)
    before = _markup(tokenizer, "<|im_start|>user\n")
    if system is not None:
        before = (*_markup(tokenizer, f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"), MARK)
    ending = "<think>\n" if thinking else "<think>\n\n</think>\n\n"
    return Frame(before, _markup(tokenizer, f"<|im_end|>\n<|im_start|>assistant\n{ending}"))


def has_template(checkpoint: Checkpoint) -> bool:
    return _source(checkpoint) is not None


def template_frame(checkpoint: Checkpoint, tokenizer: Tokenizer, **variables: Any) -> Frame:
    """Make the frame that the checkpoint's own template puts around one user turn."""
    if (found := _source(checkpoint)) is None:
        raise checkpoint.error(TEMPLATE, f"the file is missing, and {TOKENIZER_CONFIG} has no chat_template either")
    file, source = found
    messages = [{"role": "user", "content": f"{SPACE}{STAND_IN}{SPACE}"}]
    variables = _special_tokens(checkpoint) | variables
    try:
        rendered = _environment().from_string(source).render(messages=messages, add_generation_prompt=True, **variables)
    except Exception as error:  # A template can raise whatever its expressions can.
        raise checkpoint.error(file, f"the chat template fails: {error}") from error
    if rendered.count(STAND_IN) != 1:
        raise checkpoint.error(file, "the chat template does not show the user's turn exactly once, as it is")
    before, after = rendered.split(STAND_IN)
    frame = Frame(
        before=_markup(tokenizer, before.removesuffix(SPACE)),
        after=_markup(tokenizer, after.removeprefix(SPACE)),
        trims_start=not before.endswith(SPACE),
        trims_end=not after.startswith(SPACE),
    )
    if not frame.after:
        raise checkpoint.error(file, "the chat template does not open the assistant's turn")
    return frame


def _markup(tokenizer: Tokenizer, literal: str) -> tuple[Part, ...]:
    return encoded_ahead(tokenizer.markup(literal), tokenizer)


def _source(checkpoint: Checkpoint) -> tuple[str, str] | None:
    if checkpoint.has(TEMPLATE):
        return TEMPLATE, checkpoint.text(TEMPLATE)
    for file in filter(checkpoint.has, (TOKENIZER_CONFIG, "chat_template.json")):
        source = checkpoint.json(file).get("chat_template")
        if isinstance(source, list):
            named = checkpoint.check(file, source, list[dict[str, str]])
            source = next((entry.get("template") for entry in named if entry.get("name") == "default"), None)
        if source is not None:
            return file, checkpoint.check(file, source, str)
    return None


def _special_tokens(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read `bos_token` and its like, which templates use by name."""
    tokens = {}
    for file in filter(checkpoint.has, ("special_tokens_map.json", TOKENIZER_CONFIG)):
        for name, token in checkpoint.json(file).items():
            spelling = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(spelling, str):
                tokens[name] = spelling
    return tokens


def _environment() -> ImmutableSandboxedEnvironment:
    def fail(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    filters: dict[str, Any] = {"tojson": partial(json.dumps, ensure_ascii=False)}
    functions: dict[str, Any] = {"raise_exception": fail, "strftime_now": lambda form: datetime.now().strftime(form)}
    environment.filters.update(filters)
    environment.globals.update(functions)
    return environment
