"""`hyperparameter_search`: one `train` for each of optuna's trials."""

import logging
import math
from collections.abc import Callable
from typing import Any

from transformers.trainer_utils import BestRun, HPSearchBackend, default_compute_objective, default_hp_space_optuna

from snugfit.compat.machine import Machine
from snugfit.compat.overrides import call
from snugfit.config.trainer_arguments import RENAMED
from snugfit.engine.loop import Diverged
from snugfit.errors import SettingsError, TrainingError

log = logging.getLogger(__name__)
_OF_OPTIMIZE = ("timeout", "gc_after_trial", "catch")


class Searching:
    args: Any
    machine: Machine
    model_init: Any
    train: Callable[..., Any]
    evaluate: Callable[..., Any]
    tell: Callable[..., None]
    hp_search_backend: Any = None
    hp_name: Any = None
    objective: Any = None
    _trial: Any = None

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, n_trials: int = 20, direction: Any = "minimize",
        backend: Any = None, hp_name: Any = None, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """The best run, or with several directions a list of them. Other keywords go to optuna."""
        if (name := getattr(backend, "value", backend)) not in (None, "optuna"):
            raise SettingsError(f"hyperparameter_search has no {name!r} backend here. Give backend='optuna'.")
        if self.model_init is None:
            raise SettingsError("Each trial needs a new model. Give the Trainer model_init in place of model.")
        if kwargs.pop("n_jobs", 1) != 1:
            raise SettingsError("The trials share one trainer, so they cannot run at once. Leave out n_jobs.")
        self.hp_space, self.hp_name = hp_space or default_hp_space_optuna, hp_name
        self.compute_objective = compute_objective or default_compute_objective
        self.hp_search_backend, group = HPSearchBackend.OPTUNA, self.machine.process_group
        try:
            if not group.leads:
                self._follow(kwargs.get("catch", ()))
            return group.lead(lambda: self._study(n_trials, direction, kwargs))
        finally:
            self.hp_search_backend = self._trial = None

    def _study(self, trials: int, direction: Any, options: dict[str, Any]) -> Any:
        import optuna

        def run(trial: Any) -> Any:
            if group.size > 1:  # The others get the values, so all must be drawn now.
                self.call_model_init(trial)
                self.hp_space(trial)
                group.tell(optuna.trial.FixedTrial(trial.params, trial.number))
            return self._try(trial)

        group, limits = (
            self.machine.process_group,
            {name: options.pop(name) for name in _OF_OPTIMIZE if name in options},
        )
        try:
            study = optuna.create_study(
                **{"direction" if isinstance(direction, str) else "directions": direction}, **options
            )
            study.optimize(run, trials, **limits)
        finally:
            group.tell(None)
        if not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
            raise TrainingError("No trial ran to its end. Try lower learning rates, or a pruner that waits longer.")
        if len(study.directions) > 1:
            return [BestRun(str(best.number), best.values, best.params) for best in study.best_trials]
        return BestRun(str(study.best_trial.number), study.best_value, study.best_params)

    def _follow(self, caught: Any) -> None:
        from optuna import TrialPruned

        while trial := self.machine.process_group.tell(None):
            try:
                self._try(trial)
            except Exception as error:
                if not isinstance(error, (TrialPruned, *([caught] if isinstance(caught, type) else caught))):
                    self.machine.process_group.tell(None)  # The leader has the same error, and ends the search.
                    return

    def _try(self, trial: Any) -> Any:
        self.objective = None
        try:
            self.train(resume_from_checkpoint=None, trial=trial)
        except Diverged:
            log.warning(f"Trial {trial.number} has failed: its loss or its gradient is NaN or infinite.")
            return math.nan
        return self.compute_objective(self.evaluate()) if self.objective is None else self.objective

    def call_model_init(self, trial: Any = None) -> Any:
        if (model := call(self.model_init, trial=trial)) is None:
            raise SettingsError("model_init returned None. It must return the model.")
        return model

    def _hp_search_setup(self, trial: Any) -> None:
        self._trial = trial
        for name, value in self.hp_space(trial).items() if self.hp_search_backend and trial is not None else ():
            if not hasattr(self.args, name := RENAMED.get(name, name)):
                log.warning(f"hp_space gives {name}, which is not a training argument. Only model_init can use it.")
                continue
            kind = type(getattr(self.args, name))
            is_fraction = kind is int and value != int(value)
            setattr(self.args, name, value if kind is type(None) or is_fraction else kind(value))

    def _report_to_hp_search(self, trial: Any, step: int, metrics: dict[str, Any]) -> None:
        if self.hp_search_backend is None or trial is None:
            return
        from optuna import TrialPruned

        def is_pruned() -> bool:
            if len(trial.study.directions) > 1:
                return False
            trial.report(self.objective, step)
            return bool(trial.should_prune())

        self.objective = self.compute_objective(dict(metrics))
        if self.machine.process_group.lead(is_pruned):
            self.tell("on_train_end")
            raise TrialPruned
