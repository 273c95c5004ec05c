"""`--time`: as many of the recipe's steps as the measured pace allows."""

import logging
from bisect import bisect_right
from dataclasses import replace

from snugfit.config.values import show_duration
from snugfit.errors import SettingsError
from snugfit.planning.plan import Plan
from snugfit.planning.planner import MemoryPlan
from snugfit.training.run_spec import RunSpec

log = logging.getLogger(__name__)
# Plans of time are off by up to a tenth.
_SHARE = 0.9


def seconds_to_measure(run_spec: RunSpec) -> float:
    return min(6, (run_spec.recipe.time or 0) / 30)


def timed(
    run_spec: RunSpec, memory_plan: MemoryPlan, pace: tuple[float, float], measured: bool, spent: float
) -> tuple[RunSpec, Plan]:
    """A run that goes on keeps the steps that it was given."""

    def plan_of(steps: int) -> Plan:
        return replace(run_spec, steps=steps).plan(memory_plan, *pace, measured=measured, spent=spent)

    limit, wanted = run_spec.recipe.time, run_spec.steps
    if not limit or run_spec.start.previous:
        return run_spec, plan_of(wanted)
    steps = bisect_right(range(1, wanted + 1), _SHARE * limit, key=lambda steps: plan_of(steps).seconds)
    if not steps:
        raise SettingsError(
            "--time is too short: loading, one training step and scoring take about "
            f"{show_duration(plan_of(1).seconds / _SHARE)}. Raise --time, or give a smaller --model or --eval-size."
        )
    if steps < wanted:
        log.info(f"--time leaves room for {steps:,} of the {wanted:,} planned steps.")
        run_spec = replace(run_spec, steps=steps, recipe=replace(run_spec.recipe, epochs=None, max_steps=steps))
    return run_spec, plan_of(steps)
