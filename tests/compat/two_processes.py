"""Run by torchrun: subclasses in two processes do what they do in one that stands for two devices."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from snugfit import compat
from snugfit.distributed.process_group import ProcessGroup
from tests.compat.test_compat import ROWS, trained, trainer
from tests.compat.test_compat_examples import assert_same_history
from tests.compat.test_overrides import TEXTS, OwnBackward, PassesOn, PrunesTheSecond, llama, searched, with_mixin

RANK = int(os.environ.get("RANK", 0))


@contextmanager
def alone():
    with patch("snugfit.utils.launchers.place", lambda: None), patch("snugfit.compat.machine.joined", ProcessGroup):
        yield {"output_dir": f"alone-{RANK}", "tpu_num_cores": 2}


class Gathers:
    """Three batches an epoch leave one process with none, in training and in evaluation."""

    rows = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.rows += len(self.accelerator.gather(inputs["labels"][:, 0])) * model.training
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _save(self, output_dir=None, state_dict=None):
        self.accelerator.wait_for_everyone()
        super()._save(output_dir, state_dict)


class GathersInSteps(Gathers, PassesOn):
    pass


class ScalesAsThePeer:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        loss = outputs.loss * (self.accelerator.num_processes if self.args.average_tokens_across_devices else 1)
        return (loss, outputs) if return_outputs else loss


class ScalesInSteps(ScalesAsThePeer, PassesOn):
    pass


class Divides:
    def get_train_dataloader(self):
        sampler = DistributedSampler(self.train_dataset, 2, self.args.process_index)
        return DataLoader(self.train_dataset, 8, sampler=sampler, collate_fn=self.data_collator)


def subclasses():
    for mixin in (OwnBackward, PassesOn, Gathers, GathersInSteps, ScalesAsThePeer, ScalesInSteps, Divides):
        given = {"rows": TEXTS["rows"][:22], "parts": TEXTS["parts"], "eval_strategy": "epoch"}
        found = trained(with_mixin(mixin), llama(), **given)
        with alone() as own:
            expected = trained(with_mixin(mixin), llama(), **given, **own)
        assert_same_history(found.state.log_history, expected.state.log_history)
        assert found.state.global_step == 4
        if issubclass(mixin, Gathers) and not RANK:
            assert found.rows == expected.rows == 44


def own_evaluation():
    one = trainer()
    accelerator, loader = one.accelerator, one.get_eval_dataloader(ROWS[:20])
    assert (len(loader), accelerator.num_processes, accelerator.is_main_process) == (2, 2, not RANK)
    labels = [accelerator.gather_for_metrics(batch["labels"]) for batch in loader]
    assert torch.cat(labels).tolist() == [row["label"] for row in ROWS[:20]]
    padded = accelerator.pad_across_processes(torch.ones(1, 1 + RANK), dim=1, pad_index=-100)
    assert accelerator.gather({"ids": padded})["ids"].tolist() == [[1, -100], [1, 1]]
    assert accelerator.gather_for_metrics([f"from {RANK}"]) == ["from 0", "from 1"]
    assert accelerator.reduce(torch.tensor(1.0 + RANK), "mean") == 1.5


def search():
    given = {"eval_strategy": "epoch", "pruner": PrunesTheSecond(), "save_strategy": "no"}
    found = searched(compat, **given)
    with alone() as own:
        expected = searched(compat, **given, **own)
    assert (found.run_id, found.objective) == (expected.run_id, pytest.approx(expected.objective, rel=1e-4))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    subclasses()
    own_evaluation()
    search()
    Path(f"passed-{RANK}").touch()
