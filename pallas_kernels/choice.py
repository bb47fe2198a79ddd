"""Which implementation of an operation runs."""

from typing import Literal

Kernels = Literal["auto", "pallas", "xla", "interpret"]
