"""Libraries that only some users install."""

from importlib import import_module
from typing import Any

from snugfit.errors import SettingsError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingsError(
            f"{purpose} needs a library that cannot be imported ({error}). Run: pip install 'snugfit[{extra}]'"
        ) from None
