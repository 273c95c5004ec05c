"""Settings: those in `Recipe` change the result, and those in `Execution` must not."""

from snugfit.config.settings import Execution, Generation, Recipe, flag

__all__ = ["Execution", "Generation", "Recipe", "flag"]
