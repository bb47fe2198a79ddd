"""Describe the machine on which a result was measured."""

import platform
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import jax

from omnijax import __version__
from omnijax.runtime.cores import usable_cores


def describe_machine() -> dict[str, str]:
    return {
        "device": jax.devices()[0].device_kind,
        "processor": _processor(),
        "cores": str(usable_cores()),
        "jax": jax.__version__,
        "omnijax": __version__,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
