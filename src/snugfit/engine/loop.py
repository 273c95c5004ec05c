"""The loop: step, evaluate, log, checkpoint."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from snugfit.batching import BatchSampler, Rows
from snugfit.config import Recipe
from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.state import State, Step
from snugfit.engine.step_runner import Array, StepRunner
from snugfit.errors import TrainingError, plural
from snugfit.optim.schedule import Schedule
from snugfit.optim.updater import Updater

log = logging.getLogger(__name__)


class Diverged(TrainingError):
    """The weights have gone bad, so there is nothing worth saving."""


@dataclass(frozen=True)
class Result:
    """`scores` include the mean `loss`. `outputs` are whatever they came from."""

    scores: dict[str, float]
    outputs: Any = None


Evaluation = Callable[[StepRunner], Result]


def on_outputs(rows: Rows, score: Callable[[Array], dict[str, float]]) -> Evaluation:
    """The evaluation that scores the objective's own outputs for these rows."""

    def evaluate(step_runner: StepRunner) -> Result:
        losses, outputs = step_runner.outputs(rows)
        loss = float(losses.sum() / step_runner.objective.weights[rows].sum())
        return Result({**(score(outputs) if math.isfinite(loss) else {}), "loss": loss}, outputs)

    return evaluate


@dataclass
class Loop:
    step_runner: StepRunner
    updater: Updater
    sampler: BatchSampler
    schedule: Schedule
    recipe: Recipe
    evaluation: Evaluation | None
    checkpoints: Checkpoints
    state: State
    # On all the validation rows, where `evaluation` sees only some.
    whole_evaluation: Evaluation | None = None
    # 1 if a higher score on the recipe's metric is better, and -1 if a lower one is.
    direction: int = 1
    half_updated: bool = field(default=False, init=False)
    # The results for the latest and the best weights, so that the final scores need no further pass.
    _results: dict[int, Result] = field(default_factory=dict, init=False)

    @property
    def done(self) -> bool:
        return self.state.unlogged is None and (self.state.step >= self.schedule.end or self.state.stopped_early)

    def steps(self) -> Iterator[Step]:
        """Unless `half_updated`, the state and the weights agree whenever this yields or raises."""
        state = self.state
        if self.evaluation and state.step == self.schedule.first > 0 and state.best_score is None:
            self._judge()  # A new stage has to beat the model that it starts from.
        while not self.done:
            state.unlogged = state.unlogged or self._learn()
            every = self.recipe.eval_every or self.sampler.steps_per_epoch
            is_due = self.evaluation and (state.step % every == 0 or state.step == self.schedule.end)
            scores = self._judge() if is_due else None
            retries, self.step_runner.fallback.retries = self.step_runner.fallback.retries, 0
            step = Step(**state.unlogged, eval=scores, retries=retries)
            state.unlogged = None
            state.retries += retries
            yield step

    def finish(self) -> Result | None:
        """Put the weights to keep in the module, and return their evaluation."""
        self.step_runner.release()
        self.updater.release()
        step = self.state.step
        if self.state.best_step is not None and (step in self._results or self._last_is_no_better()):
            step = self.state.best_step
        if step != self.state.step:
            log.info(f"Keeping the weights of step {step}, which had the best validation {self.recipe.metric}.")
            self.checkpoints.restore_best(self.step_runner.objective.module, self.updater, step)
        if self.whole_evaluation:
            log.info("Scoring all the validation rows ...")
            return self.whole_evaluation(self.step_runner)
        return (self._results.get(step) or self._evaluate()) if self.evaluation else None

    def _last_is_no_better(self) -> bool:
        """A callback may stop the run between two evaluations."""
        self._results[self.state.step] = self._evaluate()
        return not self._beats_best(self._results[self.state.step].scores)

    def _learn(self) -> dict[str, Any]:
        started, state = time.perf_counter(), self.state
        rows, lr = self.sampler.at(state.step), self.schedule.at(state.step)
        if self.step_runner.objective.reads_ahead:
            for step in range(state.step, min(state.step + 2, self.schedule.end)):
                self.step_runner.read_ahead(self.sampler.at(step), self.recipe.seed, step)
        losses, norm = self.step_runner.gradient(rows, self.recipe.seed, state.step, self.updater, state.scale)
        loss = float(losses.sum() / self.step_runner.objective.weights[rows].sum())
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise Diverged(
                f"The {'gradient' if math.isfinite(loss) else 'loss'} is NaN or infinite at step {state.step + 1}, "
                f"so training has stopped. Try a lower --lr than {self.schedule.peak:g}"
                f"{', or --precision fp32' if self.step_runner.precision != 'fp32' else ''}, with --overwrite."
            )
        clipped = min(1.0, self.recipe.clip_norm / (norm + 1e-6)) if self.recipe.clip_norm else 1.0
        scale = state.scale.use() if self.step_runner.precision == "fp16" else 1.0
        self.half_updated = True
        self.updater.update(lr, clipped / scale)
        if self.step_runner.device.kind != "cuda":  # There the update runs while the host prepares the next step.
            self.step_runner.device.synchronize()
        self.half_updated, norm = False, self.updater.latest_norm(norm)
        state.step += 1
        state.mean_loss = loss if state.mean_loss is None else 0.9 * state.mean_loss + 0.1 * loss
        return {
            "step": state.step,
            "steps": self.schedule.end,
            "epoch": state.step / self.sampler.steps_per_epoch,
            "loss": loss,
            "mean_loss": state.mean_loss,
            "lr": lr,
            "grad_norm": norm,
            "rows": len(rows),
            "seconds": time.perf_counter() - started,
            "row_ids": self.sampler.name(rows).tolist(),
            "row_losses": losses.tolist(),
            "stats": self.step_runner.objective.stats,
        }

    def _evaluate(self) -> Result:
        assert self.evaluation
        result = self.evaluation(self.step_runner)
        if not math.isfinite(result.scores["loss"]):
            raise Diverged(f"The validation loss is NaN or infinite. Try a lower --lr than {self.schedule.peak:g}.")
        return result

    def _beats_best(self, scores: dict[str, float]) -> bool:
        """On a tie the later weights win: they have trained for longer."""
        best, sign = self.state.best_score, self.direction
        return best is None or sign * scores[str(self.recipe.metric)] >= sign * best

    def _judge(self) -> dict[str, float]:
        """Evaluate, keep the weights if they are the best yet, and stop if patience has run out."""
        state = self.state
        result = self._evaluate()
        scores = result.scores
        score = scores[str(self.recipe.metric)]
        is_best = self._beats_best(scores)
        state.stale_evaluations = 0 if is_best and score != state.best_score else state.stale_evaluations + 1
        if is_best:
            state.best_score = score
            state.best_step = self._keep() if self.recipe.keep_best and state.step < self.schedule.end else None
        self._results = {step: found for step, found in self._results.items() if step == state.best_step}
        self._results[state.step] = result
        if self.recipe.patience and state.stale_evaluations >= self.recipe.patience and state.step < self.schedule.end:
            log.info(
                f"Stopping early: {self.recipe.metric} has not improved for "
                f"{plural(self.recipe.patience, 'evaluation')}."
            )
            state.stopped_early = True
        return scores

    def _keep(self) -> int | None:
        try:
            self.checkpoints.save_best(self.step_runner.objective.module, self.updater, self.state.step)
        except OSError as error:
            log.warning(
                f"Cannot save the best weights ({error}). Unless disk space is freed, the run ends with the last "
                "step's weights."
            )
            return None
        return self.state.step
