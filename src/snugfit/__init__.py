"""Fine-tuning that fits and finishes. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.config import Execution, Generation, Recipe
from snugfit.errors import (
    BudgetError,
    DataError,
    FolderError,
    ModelError,
    SettingsError,
    SnugfitError,
    Stopped,
    TrainingError,
    UserError,
)

if TYPE_CHECKING:
    from snugfit.api import Fitted, Plan, Run, Step, fit, load, plan, train

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "DataError",
    "Execution",
    "Fitted",
    "FolderError",
    "Generation",
    "ModelError",
    "Plan",
    "Recipe",
    "Run",
    "SettingsError",
    "SnugfitError",
    "Step",
    "Stopped",
    "TrainingError",
    "UserError",
    "fit",
    "load",
    "plan",
    "train",
]


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, so it waits until something needs it."""
    if name in __all__:
        return getattr(import_module("snugfit.api"), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
