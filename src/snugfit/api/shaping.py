"""The few shapes in which a run's micro-batches go to a device that records or compiles them."""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any

from snugfit.api.setup import Setup
from snugfit.batching import Cost, Rows, cut, share
from snugfit.batching.token_buckets import Buckets, Size
from snugfit.engine.ladder import Rung
from snugfit.engine.replay import Replay
from snugfit.runtime.team import Team

_STEPS, _MICRO_BATCHES = 1000, 2000
# A graph takes about four eager passes to record and check, and a compilation far longer.
_RECORDED, _COMPILED = 4, 3


def _micro_batches(setup: Setup, cost: Cost, rung: Rung, team: Team) -> list[Rows]:
    """This process's first ones. They count from the run's start, so a resume gets the same shapes."""

    def every() -> Iterator[Rows]:
        for step in range(_STEPS if setup.recipe.time else min(setup.steps, _STEPS)):
            rows = setup.order.at(step)
            own = rows[share(lengths[rows], cost, team.size)[team.rank]]
            yield from (own[part] for part in cut(lengths[own], cost, rung.tokens))

    lengths = setup.course.lengths
    return list(islice(every(), _MICRO_BATCHES))


def _size(setup: Setup, job: Any, rows: Rows) -> Size:
    return Size.of(job.lengths[rows], max(1, int(job.weights[rows].sum())) * setup.course.head.has_vocabulary)


def plan_buckets(setup: Setup, job: Any, cost: Cost, rung: Rung, team: Team) -> Buckets | None:
    """None if a compiler would meet other sizes too, as when steps are cut into a few long rows and many short ones."""
    sizes = [_size(setup, job, rows) for rows in _micro_batches(setup, cost, rung, team)]
    longest, is_compiled = tuple(job.lengths.max(0).tolist()), setup.is_fixed
    buckets = Buckets.plan(sizes, cost, rung.tokens, longest, _COMPILED if is_compiled else _RECORDED, is_compiled)
    return (
        None
        if is_compiled and not all(buckets.choose(size, rung.tokens) in buckets.sizes for size in sizes)
        else buckets
    )


def replay_for(setup: Setup, job: Any, rung: Rung, team: Team, buckets: Buckets | None) -> Replay:
    """Without buckets, the shapes are those of the padded model."""
    by_shape: dict[Hashable, list[Rows]] = {}
    for rows in _micro_batches(setup, job.cost, rung, team):
        if buckets:
            shape: Hashable = buckets.choose(_size(setup, job, rows), rung.tokens)
        else:
            shape = job.cost.shape_for(job.lengths[rows], rung.tokens)
        by_shape.setdefault(shape, []).append(rows)
    samples = [(found[0], found[-1]) for shape, found in by_shape.items() if shape]
    return Replay(job, setup.device, setup.memory.precision, samples)
