"""Libraries that take seconds to import, and that an export does without. Each is imported when it is first used."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["distributed", "functional", "is_loaded", "nn", "torch", "transformers"]


def is_loaded(library: str) -> bool:
    return sys.modules.get(library) is not None


class _Deferred:
    """importlib's `LazyLoader` would need the library installed, and would put it in `sys.modules`."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


if TYPE_CHECKING:
    import torch
    import transformers
    from torch import distributed, nn
    from torch.nn import functional
else:
    torch, transformers = _Deferred("torch"), _Deferred("transformers")
    distributed, nn = _Deferred("torch.distributed"), _Deferred("torch.nn")
    functional = _Deferred("torch.nn.functional")
