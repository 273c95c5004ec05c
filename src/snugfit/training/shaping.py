"""The few shapes in which a run's micro-batches go to a device that records or compiles them."""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any

from snugfit.batching import Cost, Rows, cut, share
from snugfit.batching.token_buckets import Buckets, Size
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.replay import Replay
from snugfit.training.run_spec import RunSpec

_STEPS, _MICRO_BATCHES = 1000, 2000
# A graph takes about four eager passes to record and check, and a compilation far longer.
_RECORDED, _COMPILED = 4, 3


def _micro_batches(
    run_spec: RunSpec, cost: Cost, microbatch: MicrobatchConfig, process_group: ProcessGroup
) -> list[Rows]:
    """This process's first ones. They count from the run's start, so a resume gets the same shapes."""

    def every() -> Iterator[Rows]:
        for step in range(_STEPS if run_spec.recipe.time else min(run_spec.steps, _STEPS)):
            rows = run_spec.sampler.at(step)
            own = rows[share(lengths[rows], cost, process_group.size)[process_group.rank]]
            yield from (own[part] for part in cut(lengths[own], cost, microbatch.tokens))

    lengths = run_spec.task.lengths
    return list(islice(every(), _MICRO_BATCHES))


def _size(run_spec: RunSpec, objective: Any, rows: Rows) -> Size:
    return Size.of(
        objective.lengths[rows], max(1, int(objective.weights[rows].sum())) * run_spec.task.head.has_vocabulary
    )


def plan_buckets(
    run_spec: RunSpec, objective: Any, cost: Cost, microbatch: MicrobatchConfig, process_group: ProcessGroup
) -> Buckets | None:
    """None if a compiler would meet other sizes too, as when steps are cut into a few long rows and many short ones."""
    sizes = [_size(run_spec, objective, rows) for rows in _micro_batches(run_spec, cost, microbatch, process_group)]
    longest, is_compiled = tuple(objective.lengths.max(0).tolist()), run_spec.is_fixed
    buckets = Buckets.plan(
        sizes, cost, microbatch.tokens, longest, _COMPILED if is_compiled else _RECORDED, is_compiled
    )
    return (
        None
        if is_compiled and not all(buckets.choose(size, microbatch.tokens) in buckets.sizes for size in sizes)
        else buckets
    )


def replay_for(
    run_spec: RunSpec,
    objective: Any,
    microbatch: MicrobatchConfig,
    process_group: ProcessGroup,
    buckets: Buckets | None,
) -> Replay:
    """Without buckets, the shapes are those of the padded model."""
    by_shape: dict[Hashable, list[Rows]] = {}
    for rows in _micro_batches(run_spec, objective.cost, microbatch, process_group):
        if buckets:
            shape: Hashable = buckets.choose(_size(run_spec, objective, rows), microbatch.tokens)
        else:
            shape = objective.cost.shape_for(objective.lengths[rows], microbatch.tokens)
        by_shape.setdefault(shape, []).append(rows)
    samples = [(found[0], found[-1]) for shape, found in by_shape.items() if shape]
    return Replay(objective, run_spec.device, run_spec.memory.precision, samples)
