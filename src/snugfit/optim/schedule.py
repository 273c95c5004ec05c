"""The learning rate as a function of the step. The shapes are those of transformers' schedules."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Covers the steps from `first` to just before `end`, counted from 0. A later stage has a later `first`."""

    shape: str
    peak: float
    warmup: float
    first: int
    end: int

    def at(self, step: int) -> float:
        done, steps = step - self.first, self.end - self.first
        # Warm-up starts from zero, so it must leave at least one step that learns.
        warm = min(math.ceil(self.warmup * steps) if self.warmup < 1 else int(self.warmup), steps - 1)
        if done < warm:
            return self.peak * done / warm
        progress = (done - warm) / (steps - warm)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak * factors[self.shape]
