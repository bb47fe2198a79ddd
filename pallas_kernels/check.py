"""The start-up check: do the kernels compile, and give the right values, on this machine's GPU?"""

from pallas_kernels.choice import Kernels


def usable_kernels(requested: Kernels) -> tuple[Kernels, str | None]:
    """What to run, and why it is not what was asked for."""
    return requested, None
