"""Keep the tiles that `omnijax bench kernels --tune` found fastest, for each kind of device, in one file."""

import logging
import math
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec
from platformdirs import user_cache_path

from pallas_kernels.tiles import DeltaTiles, TunableTiles, built_in_tiles, on_mosaic, target_device, target_generation

logger = logging.getLogger(__name__)


class Choice(msgspec.Struct, frozen=True):
    operation: Literal["attention", "delta rule"]
    sizes: tuple[int, ...]
    dtype: str
    lines: int
    """It was timed at so many tokens times heads. With 0, it holds for any number."""
    tiles: TunableTiles

    @property
    def subject(self) -> tuple[str, tuple[int, ...], str]:
        return self.operation, self.sizes, self.dtype


class _File(msgspec.Struct):
    format: Literal["omnijax-tiles"]
    version: Literal[1]
    devices: dict[str, list[Choice]]


def tiles_path() -> Path:
    return Path(os.environ.get("OMNIJAX_TILES") or user_cache_path("omnijax") / "tiles.json").expanduser()


def timed_tiles(operation: str, sizes: tuple[int, ...], dtype: str, lines: int = 0) -> TunableTiles | None:
    """Give the tiles that were timed on the target device at the number of lines nearest to this one, if any were."""
    choices = choices_for(operation, sizes, dtype)
    nearest = min(choices, key=lambda choice: abs(math.log((choice.lines or 1) / (lines or 1))), default=None)
    return nearest.tiles if nearest else None


def chosen_tiles(
    operation: str, sizes: tuple[int, ...], dtype: str, *, tokens: int, heads: int, mosaic: bool, interpret: bool
) -> TunableTiles:
    """Timed tiles come before the built-in ones. Only the newest jax interprets Mosaic, so that is never built in."""
    timed = timed_tiles(operation, sizes, dtype, tokens * heads)
    if timed and isinstance(timed, DeltaTiles) != (operation == "attention") and (mosaic or not on_mosaic(timed)):
        return timed
    return built_in_tiles(target_generation(), operation, sizes, dtype, tokens, mosaic=mosaic and not interpret)


def choices_for(operation: str, sizes: tuple[int, ...], dtype: str) -> list[Choice]:
    choices = stored_choices(tiles_path()).get(target_device(), [])
    return [choice for choice in choices if choice.subject == (operation, sizes, dtype)]


@cache
def stored_choices(path: Path) -> dict[str, list[Choice]]:
    """A process reads the file once, so that all its programs round alike even if the file changes."""
    if os.environ.get("OMNIJAX_TILES") and not os.path.exists(path):  # noqa: PTH110 (Path.exists may raise)
        logger.warning("using the built-in tiles: OMNIJAX_TILES names %s, which does not exist", path)
    try:
        return read_choices(path)
    except ValueError as error:
        logger.warning("using the built-in tiles: %s", error)
        return {}


def read_choices(path: Path) -> dict[str, list[Choice]]:
    """Give each kind of device's choices. There are none before the first tuning."""
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=_File).devices
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise ValueError(f"{path} cannot be read as version 1 of omnijax-tiles: {error}") from None


def store_choices(device: str, choices: Sequence[Choice]) -> None:
    """Replace what the file holds for these operations, sizes and dtypes on this kind of device, and keep the rest."""
    path, subjects = tiles_path(), {choice.subject for choice in choices}
    devices = read_choices(path)
    devices[device] = [*(old for old in devices.get(device, []) if old.subject not in subjects), *choices]
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(_File("omnijax-tiles", 1, devices))) + b"\n")
    draft.replace(path)
    stored_choices.cache_clear()
