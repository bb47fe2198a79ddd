"""Libraries that only some users need."""

from importlib import import_module
from types import ModuleType

from omnijax.errors import OmnijaxError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise OmnijaxError(f"this needs {module} ({error}): pip install 'omnijax[{extra}]'") from None
