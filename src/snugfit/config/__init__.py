"""Settings: a Recipe changes the result, an Execution must not."""

from snugfit.config.settings import Execution, Generation, Recipe, flag

__all__ = ["Execution", "Generation", "Recipe", "flag"]
