"""Collectives and FSDP in a group of one process. On a machine with one GPU, this is what can run of NCCL."""

from types import SimpleNamespace

import pytest
from torch import distributed

from snugfit import sharding
from snugfit.distributed import startup
from snugfit.distributed.process_group import ProcessGroup
from tests import tiny
from tests.speedups.test_fixed_shapes import PLAIN


@pytest.mark.parametrize("shard", ["none", "fsdp"])
def test_a_group_of_one_gives_the_result_of_no_group(train, monkeypatch, shard):
    alone, total, check, sums = train(out="alone", **PLAIN), ProcessGroup.sum, sharding.check, []
    monkeypatch.setattr(ProcessGroup, "sum", lambda _, tensors: sums.append(total(SimpleNamespace(size=2), tensors)))
    monkeypatch.setattr(sharding, "check", lambda model, recipe, way, _: check(model, recipe, way, 2))
    startup._begin(distributed.HashStore(), 0, 1)
    try:
        run = train(shard=shard, **PLAIN)
    finally:
        distributed.destroy_process_group()
    assert sums
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(alone.path), rel=1e-4)
