"""These options say how the server treats its callers, whatever the model is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from omnijax.settings import Settings


@dataclass(frozen=True)
class ServerOptions:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """`/v1` accepts these bearer keys. With none, it accepts everyone."""
    max_queue: int = 256
    """This many requests may be waiting or running at once."""
    deadline: float = 300
    """A request may take this many seconds from its arrival to its answer."""
    warm_tokens: int | None = None
    """Packs up to this length are compiled before `/ready`. None leaves that to the engine."""
    engine_process: bool = False
    """If this is true, the engine runs in a process of its own. On a GPU it would otherwise wait for the GIL."""
    max_queue_mb: int = 512
    """Large requests may hold this many MiB between them, and bodies that are still arriving half as many."""
    added_models: Mapping[str, Settings] = field(default_factory=dict)
    """These models are served beside the first, under these names."""
    aliases: Mapping[str, str | None] = field(default_factory=dict)
    """Each key is a further name for the model that its value names. None stands for the first model."""
    cors_origins: tuple[str, ...] = ()
    """Pages from these origins may call the server from a browser."""
    spin: bool = True
    """If this is true, a server with an engine process keeps two cores awake around a lone request."""

    @property
    def max_queue_bytes(self) -> int:
        return self.max_queue_mb * 2**20

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_keys):
            raise ValueError("an API key must be printable ASCII without spaces, and cannot be empty")
