"""The memory and the micro-batches of an export, whose runtime does the work in place of torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.engine.step_runner import StepRunner
from snugfit.planning.memory import ModelMemory


class ExportMemory(ModelMemory):
    @property
    def weights(self) -> float:
        return 4 * self.shape.weights

    @property
    def _loading(self) -> float:
        return self.weights

    @property
    def _kernels(self) -> float:
        return 0


class ExportRunner(StepRunner):
    """Of a `StepRunner`'s methods, only `each` works."""

    def _stop_training(self) -> None:
        pass

    @contextmanager
    def inferring(self) -> Iterator[None]:
        if self.watchdog:
            self.watchdog.look()
        yield
