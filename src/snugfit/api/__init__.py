"""The wiring behind the public functions."""

from snugfit.api.fitting import Fitted, fit
from snugfit.api.planning import plan
from snugfit.api.run import Run, load
from snugfit.api.training import train
from snugfit.engine.state import Step
from snugfit.planning.plan import Plan

__all__ = ["Fitted", "Plan", "Run", "Step", "fit", "load", "plan", "train"]
