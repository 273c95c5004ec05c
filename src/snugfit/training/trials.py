"""An architecture with no padding-free path is tried before its first step, and refused if it cannot do the task."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from snugfit.batching import ForwardOptions, Rows
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.models.source import Head, Model
from snugfit.planning.planner import MemoryPlan
from snugfit.runtime.device import highest_precision
from snugfit.speedups.families import FAMILIES
from snugfit.speedups.networks import Padded
from snugfit.speedups.tuning import probe_rows
from snugfit.training.run_spec import RunSpec


def refusing(run_spec: RunSpec) -> AbstractContextManager[None]:
    """Loading takes the model through several passes, forward and back. Inside, one that fails is a refusal."""
    if run_spec.source.config.model_type in FAMILIES:
        return nullcontext()
    return run_spec.source.failing(
        run_spec.task.head, f"fails on a trial batch of {run_spec.splits.schema.spec.medium or 'text'}"
    )


def try_out(run_spec: RunSpec, step_runner: StepRunner, memory_plan: MemoryPlan) -> None:
    """What those passes leave out: the longest row, generation, and whether a decoder can see its own targets."""
    task, source = run_spec.task, run_spec.source
    if source.config.model_type in FAMILIES or run_spec.start.previous:
        return
    objective, longest = step_runner.objective, np.unique(task.lengths.argmax(0))

    def forward(places: Rows, microbatch: MicrobatchConfig) -> list[float]:
        return objective.forward(longest[places], None, ForwardOptions(chunk=microbatch.chunk))[0].tolist()

    advice = ", so a lower --max-length may help" * bool(run_spec.recipe.max_length)
    with source.failing(task.head, f"fails on a row of {task.lengths.max()} tokens{advice}"):
        step_runner.each(objective.lengths[longest], objective.cost, forward)
    if task.head is Head.CAUSAL and _reads_ahead(run_spec, objective.module):
        raise source.refusal(
            task.head, "can attend to the tokens that it should predict, so it would learn only to copy them"
        )
    if task.writes:
        with source.failing(task.head, "fails to generate text"):
            task.evaluation(run_spec.memory, memory_plan, task.splits.train_rows[:1])(step_runner)


def _reads_ahead(run_spec: RunSpec, model: Model) -> bool:
    """Whether the logits before a row's last token change with that token."""
    stock = Padded(model.eval(), run_spec.device.torch)
    ids = stock.inputs(probe_rows(run_spec.task.tokens))["input_ids"][:1]
    other = ids.clone()
    other[0, -1] = ids[0, (ids[0] != ids[0, -1]).int().argmax()]
    with torch.no_grad(), highest_precision():
        inputs = [
            {"input_ids": row, "attention_mask": torch.ones_like(row), "use_cache": False} for row in (ids, other)
        ]
        first, second = (stock.run(given, None, False)[0].float() for given in inputs)
    change = (first - second).norm(dim=1)
    # Rounding may differ where experts see other batches. Even with random weights, a leak is far above it.
    return len(change) > 1 and bool(change[:-1].max() > 1e-4 * first.norm(dim=1).max())
