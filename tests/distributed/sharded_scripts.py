"""Trainer scripts that ask for sharding, as scenarios for two processes. Each is compared with itself unsharded."""

import copy
import os
import pickle
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from datasets import Dataset
from torch.distributed.tensor import DTensor
from transformers import DataCollatorForSeq2Seq, TrainerCallback

from snugfit import compat
from snugfit.compat import sharded
from snugfit.distributed.startup import joined
from snugfit.kernels import cpu
from tests import tiny, tiny_language
from tests.compat import test_compat
from tests.compat.test_compat_examples import NO_DROPOUT

# The last step has one batch, so one process has none.
ROWS = test_compat.ROWS[:20]
TEXTS = [{"input_ids": row["input_ids"], "labels": row["input_ids"][: 2 + n % 5]} for n, row in enumerate(ROWS)]


class Watch(TrainerCallback):
    """The share of the weights that this process holds, in steps and between them."""

    def __init__(self):
        self.in_steps, self.between = set(), set()

    def on_step_end(self, *_, model, **__):
        self.in_steps.add(held(model))

    def on_save(self, *_, model, **__):
        self.between.add(held(model))

    on_epoch_end = on_save


def held(model):
    local = sum((w.to_local() if isinstance(w, DTensor) else w).numel() for w in model.parameters())
    return local / sum(weight.numel() for weight in model.parameters())


def same_as_whole(model, sharding, parts=None, make=test_compat.trainer, **given):
    watch, parameters = Watch(), list(model.parameters())
    given = {"rows": ROWS, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2, "optim": "sgd"} | given
    whole = make(model=copy.deepcopy(model), parts=parts, output_dir="whole", **given)
    cut = make(model=model, parts=(parts or {}) | {"callbacks": [watch]}, output_dir="cut", **given | sharding)
    start = test_compat.weights(whole).detach().clone()
    for one in (whole, cut):
        one.train()
    assert max(watch.in_steps) < 0.9
    assert watch.between == {1}
    assert all(one is other for one, other in zip(model.parameters(), parameters, strict=True))
    for name in ("loss", "grad_norm", "eval_loss"):
        found, expected = ([line[name] for line in one.state.log_history if name in line] for one in (cut, whole))
        assert found == pytest.approx(expected, rel=1e-4)
    assert tiny.distance(test_compat.weights(cut) - start, test_compat.weights(whole) - start) < 1e-3
    assert type(pickle.loads(pickle.dumps(model))) is type(whole.model)
    return cut, whole


def decoder(**parts):
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in ROWS]
    return {"rows": rows, "parts": {"data_collator": DataCollatorForSeq2Seq(test_compat.WORDS), **parts}}


@contextmanager
def too_large():
    with patch.object(sharded, "_fits", lambda *_: False):
        yield


def fsdp_scripts():
    given = {"optim": "adamw_torch", "adam_epsilon": 1e-4, "load_best_model_at_end": True, "save_steps": 2}
    cut, _ = same_as_whole(tiny.classifier("bert", **NO_DROPOUT), {"fsdp": "full_shard auto_wrap"}, **given)
    # Its checkpoints are whole, so they resume either way.
    joined().lead(lambda: shutil.copytree("cut/checkpoint-2", "halfway") and None)
    for sharding in ({}, {"fsdp": True}):
        again = test_compat.trained(rows=ROWS, resume="halfway", optim="adamw_torch", adam_epsilon=1e-4, **sharding)
        assert test_compat.losses(again) == pytest.approx(test_compat.losses(cut), rel=1e-4)
    zero = {"deepspeed": {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}}
    with patch.object(cpu, "NARROWEST", 1):
        same_as_whole(tiny_language.model("llama"), zero, learning_rate=0.1, **decoder())


def scripts_too_large_for_a_device():
    """They are tried with one layer's weights, and are evaluated sharded."""

    def make(**given):
        return test_compat.trainer(kind="Seq2Seq", predict_with_generate=True, generation_max_length=6, **given)

    parts = {"data_collator": DataCollatorForSeq2Seq(test_compat.WORDS)}
    with too_large():
        model = tiny_language.model("t5", dropout_rate=0.0)
        cut, whole = same_as_whole(model, {"fsdp": True}, parts, make, rows=TEXTS, learning_rate=0.1)
        assert cut._chooser.paths[True].is_packed
        assert (cut.predict(TEXTS).predictions == whole.predict(TEXTS).predictions).all()
        assert held(model) == 1


def sharded_subclasses():
    class Stepping(compat.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := self.compute_loss(model, inputs)).backward()
            return loss.detach()

    with patch.object(compat, "Trainer", Stepping):
        same_as_whole(tiny.classifier("bert", **NO_DROPOUT), {"fsdp": True}, learning_rate=0.1)
    own_loss = {"compute_loss_func": lambda found, labels, **_: found.logits.square().mean()}
    same_as_whole(tiny.classifier("bert", **NO_DROPOUT), {"fsdp": True}, own_loss, learning_rate=0.1)


def sharded_sft():
    def make(model, parts, output_dir, rows, **given):
        usual = {"logging_steps": 1, "use_cpu": True, "bf16": False, "disable_tqdm": True, "num_train_epochs": 2}
        args = compat.SFTConfig(output_dir, **usual, **given)
        return compat.SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows, **parts)

    rows, parts = Dataset.from_list(tiny_language.pairs(20)), {"processing_class": tiny_language.tokenizer("$A")}
    same_as_whole(tiny_language.model("llama"), {"fsdp": True}, parts, make, rows=rows, learning_rate=0.1)


def sagemaker_scripts():
    for parameters, way in (("tensor_parallel_degree=2,ddp=True", "tensor"), ("partitions=2,microbatches=4", "fsdp")):
        model = tiny_language.model("qwen3", attention_dropout=0.0)
        cut, _ = same_as_whole(model, {"mp_parameters": parameters}, learning_rate=0.1, **decoder())
        assert cut.machine.sharding.way == way
    with patch.dict(os.environ, SM_HP_MP_PARAMETERS='{"partitions": 2}'):
        assert test_compat.trainer().machine.sharding.way == "fsdp"
