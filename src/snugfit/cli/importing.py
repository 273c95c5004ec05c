"""Import torch and transformers without the garbage collector, which would walk their objects again and again."""

import gc
from contextlib import suppress
from importlib import import_module

from snugfit.utils.deferred import is_loaded


def import_libraries() -> None:
    """Only for the command's own process, since whatever exists by then is never collected."""
    if is_loaded("torch") or not gc.isenabled():
        return
    gc.disable()
    try:
        with suppress(ImportError):  # Loading the model says what is missing.
            import_module("torch")
            import_module("transformers.modeling_utils")
        gc.freeze()
    finally:
        gc.enable()
