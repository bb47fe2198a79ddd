"""A socket joins a server to its engine's process. Both ends are ours, so messages travel as pickles."""

import pickle
import struct
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from omnijax.errors import OmnijaxError
from omnijax.settings import Settings
from serving.http.options import ServerOptions

if TYPE_CHECKING:
    from omnijax.engine.jobs import Job
    from omnijax.protocol.answers import Response

LENGTH = struct.Struct("<Q")
SENT_APART_BYTES = 2**16


class Open(NamedTuple):
    settings: Settings
    options: ServerOptions


class RawRequest(NamedTuple):
    """This is a request as it came over HTTP, which nothing has parsed yet."""

    data: bytes | bytearray
    content_type: str
    tenant: str


class Order(NamedTuple):
    number: int
    job: "Job | RawRequest | None"
    """None withdraws the order of this number."""
    model: str = ""
    """A job is for the model of this name."""
    alone: bool = False
    """A raw request may take longer to prepare if the server has no other."""


class DeclinedError(OmnijaxError):
    """The engine's process does not prepare this raw request, which is dear or has a fault. The server does that."""


class Loaded(NamedTuple):
    catalogue: bytes
    """It is pickled apart, since unpickling its tokenizer takes seconds, which the event loop cannot spare."""


class Ready(NamedTuple):
    error: BaseException | None


class Done(NamedTuple):
    number: int
    started: float | None
    error: BaseException | None
    computed_tokens: int = 0
    hidden: np.ndarray | None = None
    picks: np.ndarray | None = None
    scores: np.ndarray | None = None


class Answered(NamedTuple):
    """A raw request has ended in this way."""

    number: int
    submitted: float | None
    started: float | None
    outcome: "Response | BaseException"


class Report(NamedTuple):
    done: list[Done | Answered]
    counters: Mapping[str, int]


def frame(message: tuple) -> list[bytes | memoryview]:
    """Give the pieces to send: a count, that many lengths, the pickle, and any large pictures' pixels, uncopied."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        # Wider elements could arrive unaligned.
        if memoryview(buffer).itemsize > 1 or buffer.raw().nbytes < SENT_APART_BYTES:
            return True
        apart.append(buffer.raw())
        return False

    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)
    return [b"".join([*map(LENGTH.pack, (1 + len(apart), len(data), *map(len, apart))), data]), *apart]


class Unframer:
    """It cuts a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        self._buffer += data
        messages, start = [], 0
        while bounds := self._bounds(start):
            pickled, *apart = (memoryview(self._buffer)[low:high] for low, high in pairwise(bounds))
            messages.append(pickle.loads(pickled, buffers=apart))
            start = bounds[-1]
        if start:  # Pixels stay in the old buffer.
            self._buffer = self._buffer[start:]
        return messages

    def _bounds(self, start: int) -> list[int]:
        """Give the bounds of the pieces of the message at `start`, if all of it has come."""
        buffer, start = self._buffer, start + LENGTH.size
        if len(buffer) < start:
            return []
        end = start + LENGTH.size * LENGTH.unpack_from(buffer, start - LENGTH.size)[0]
        if len(buffer) < end:
            return []
        bounds = [*accumulate((length for (length,) in LENGTH.iter_unpack(buffer[start:end])), initial=end)]
        return bounds if bounds[-1] <= len(buffer) else []
