"""The progress of training, on standard error."""

import logging
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

from snugfit.config.values import show_duration, show_size
from snugfit.engine.state import Step

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules


class Progress:
    """A bar in a terminal or a notebook; in a log file, a line now and then."""

    def __init__(self, done: int, steps: int, memory: Callable[[], int], quiet: bool) -> None:
        live = not quiet and (sys.stderr.isatty() or _in_notebook())
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self._bar = tqdm(total=steps, initial=done, bar_format=layout, dynamic_ncols=True, disable=not live)
        self._live = live
        self._memory = memory
        self._first, self._started, self._shown = done, time.monotonic(), -float("inf")
        self._rows, self._seconds = 0, 0.0

    def show(self, step: Step) -> None:
        now = time.monotonic()
        self._rows, self._seconds = self._rows + step.rows, self._seconds + step.seconds
        if now - self._shown >= (0.1 if self._live else _SECONDS_BETWEEN_LINES) or step.step == step.steps:
            self._shown = now
            left = (now - self._started) / max(1, step.step - self._first) * (step.steps - step.step)
            stats = ", ".join(f"{name} {value:.3g}" for name, value in (step.stats or {}).items() if "/" not in name)
            status = (
                f"step {step.step}/{step.steps}, {stats or f'loss {step.mean_loss:.4f}'}, "
                f"{self._rows / self._seconds:,.1f} rows/s, "
                f"{show_size(self._memory())}, {show_duration(left)} left"
            )
            if self._live:
                self._bar.n = step.step
                self._bar.set_description_str(status)
            else:
                log.info(status)
        if step.eval:
            scores = ", ".join(f"{name} {value:.4f}" for name, value in step.eval.items())
            log.info(f"Validation at step {step.step} (epoch {step.epoch:.3g}): {scores}")

    def close(self) -> None:
        self._bar.close()
