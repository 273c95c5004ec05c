"""Fine-tuning that fits and finishes. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.config import Execution, Generation, Recipe
from snugfit.config.keywords import with_keywords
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
    from snugfit.api.checking import Check, check
    from snugfit.api.export import Export, export
    from snugfit.api.fitting import Fitted, fit
    from snugfit.api.loading import load
    from snugfit.api.planning import plan
    from snugfit.api.reports import report
    from snugfit.api.sweep import Sweep, sweep
    from snugfit.api.training import train
    from snugfit.data.checks.findings import Finding
    from snugfit.engine.state import Step
    from snugfit.inference.run import Run
    from snugfit.planning.plan import Plan

SnugfitError.wording = with_keywords

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "Check",
    "DataError",
    "Execution",
    "Export",
    "Finding",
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
    "Sweep",
    "TrainingError",
    "UserError",
    "check",
    "export",
    "fit",
    "load",
    "plan",
    "report",
    "sweep",
    "train",
]
_LAZY = {
    "api.checking": ("Check", "check"),
    "api.export": ("Export", "export"),
    "api.fitting": ("Fitted", "fit"),
    "api.planning": ("plan",),
    "api.reports": ("report",),
    "api.loading": ("load",),
    "inference.run": ("Run",),
    "api.sweep": ("Sweep", "sweep"),
    "api.training": ("train",),
    "data.checks.findings": ("Finding",),
    "engine.state": ("Step",),
    "planning.plan": ("Plan",),
}


def _load(name: str) -> Any:
    """torch takes seconds to import, so it waits until something needs it."""
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"snugfit.{module}"), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker that saw this would accept any name.
    __getattr__ = _load
