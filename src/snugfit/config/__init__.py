"""Settings: a Recipe changes the result, an Execution must not."""

from snugfit.config.settings import Execution, Recipe, flag

__all__ = ["Execution", "Recipe", "flag"]
