"""A run's steps and scores, sent to TensorBoard, MLflow or Weights & Biases. Each reads its own usual variables."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from snugfit import metrics
from snugfit.engine.state import Step
from snugfit.errors import SettingsError
from snugfit.reporting.pages import settings_of
from snugfit.runs.record import Record
from snugfit.utils import extras

log = logging.getLogger(__name__)
_MODULES = {"tensorboard": "torch.utils.tensorboard", "mlflow": "mlflow", "wandb": "wandb"}


class _Tracker(Protocol):
    key: str
    """By which a resume finds the same run there."""

    def log(self, values: dict[str, float], step: int) -> None: ...

    def close(self, failed: bool) -> None: ...


class _TensorBoard:
    key = "tensorboard"

    def __init__(self, library: Any, folder: Path, key: str | None, settings: dict[str, str], done: int) -> None:
        self.writer = library.SummaryWriter(folder / self.key, purge_step=done + 1)

    def log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self.writer.close()


class _Mlflow:
    def __init__(self, library: Any, folder: Path, key: str | None, settings: dict[str, str], done: int) -> None:
        self.client, self.metric = library.MlflowClient(), library.entities.Metric
        if not key:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "snugfit")
            known = self.client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else self.client.create_experiment(name)
            key = str(self.client.create_run(experiment, run_name=folder.resolve().name).info.run_id)
            self.client.log_batch(key, params=[library.entities.Param(*item) for item in settings.items()])
        self.key = key
        self.client.update_run(key, status="RUNNING")

    def log(self, values: dict[str, float], step: int) -> None:
        now = int(1000 * time.time())
        self.client.log_batch(self.key, [self.metric(name, value, now, step) for name, value in values.items()])

    def close(self, failed: bool) -> None:
        self.client.set_terminated(self.key, "FAILED" if failed else "FINISHED")


class _Wandb:
    def __init__(self, library: Any, folder: Path, key: str | None, settings: dict[str, str], done: int) -> None:
        project, name = os.environ.get("WANDB_PROJECT", "snugfit"), folder.resolve().name
        self.run = library.init(project=project, name=name, id=key, resume="allow" if key else None, config=settings)
        self.key = self.run.id
        # Its own count of steps cannot go back, as a resume does.
        self.run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, float], step: int) -> None:
        self.run.log(values | {"step": step})

    def close(self, failed: bool) -> None:
        self.run.finish(int(failed))


_KINDS: dict[str, Callable[..., _Tracker]] = {"tensorboard": _TensorBoard, "mlflow": _Mlflow, "wandb": _Wandb}


@dataclass
class Tracking:
    """A tracker that cannot start stops the run before its first step. One that fails later is dropped."""

    libraries: dict[str, Any]
    _open: dict[str, _Tracker] = field(default_factory=dict)
    _step: int = 0

    def start(self, folder: Path, record: Record, done: int) -> None:
        """Adds each tracker's key to the record."""
        settings = {name.removeprefix("--"): value for name, value in settings_of(record).items()}
        for name, library in self.libraries.items():
            try:
                self._open[name] = _KINDS[name](library, folder, record.tracked_as.get(name), settings, done)
            except Exception as error:
                raise SettingsError(f"Cannot start {name}: {error}. Set it up, or take it out of --track.") from None
            record.tracked_as[name] = self._open[name].key

    def __call__(self, step: Step) -> None:
        self._step = step.step
        values = {f"train/{name}": getattr(step, name) for name in ("loss", "lr", "grad_norm", "epoch", "seconds")}
        values |= {f"train/{name}": value for name, value in (step.stats or {}).items()}
        values |= {f"eval/{name}": value for name, value in (step.eval or {}).items()}
        self._each(lambda tracker: tracker.log(values, step.step))

    def log_scores(self, splits: dict[str, dict[str, float]]) -> None:
        values = {f"final/{split}/{n}": own[n] for split, own in splits.items() for n in metrics.names_in(own)}
        self._each(lambda tracker: tracker.log(values, self._step))

    def _each(self, act: Callable[[_Tracker], None]) -> None:
        for name, tracker in [*self._open.items()]:
            try:
                act(tracker)
            except Exception as error:
                log.warning(f"{name} failed ({error}), and the run continues without it. log.jsonl has every step.")
                del self._open[name]


@contextmanager
def tracking(names: tuple[str, ...] | None) -> Iterator[Tracking]:
    found = Tracking({name: extras.require(_MODULES[name], name, f"--track {name}") for name in names or ()})
    failed = True
    try:
        yield found
        failed = False
    finally:
        found._each(lambda tracker: tracker.close(failed))
