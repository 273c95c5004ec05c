"""What every process of a launcher runs: python -m tests.distributed.scenarios FOLDER CASE...

Starting processes takes far longer than a tiny run, so one launch goes through many cases. The leader compares each
with a run of its own.
"""

import gc
import json
import os
import signal
import sys
from contextlib import chdir, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import snugfit
from snugfit.distributed.process_group import ProcessGroup
from snugfit.distributed.startup import joined
from snugfit.engine.step_runner import StepRunner
from snugfit.kernels import TWINS, cpu
from snugfit.optim import overlap
from snugfit.optim.updater import Updater
from snugfit.planning.memory import ModelMemory
from snugfit.speedups.families.llama import Llama
from snugfit.speedups.tuning import Target
from snugfit.tasks.language.generator import TextGenerator
from tests import tiny, tiny_language, tiny_media
from tests.engine.test_recovery import Allocator
from tests.engine.test_two_pass import InBatchNegatives, assert_gives_the_whole_batchs_gradient

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# The last step has one row, so some processes get none.
PLAIN = {"optimizer": "sgd", "lr": 0.05, "batch_size": 8, "epochs": 1, "warmup": 0, "keep_best": False}
PLAIN |= {"device": "cpu", "quiet": True, "overwrite": True}
KERNELS = [cpu.NAME] * bool(cpu.cpu_kernels(cpu.NARROWEST, "fp32"))


def make_models(folder):
    tiny.save_model(folder / "bert")
    for family in ("t5", "llama"):
        tiny_language.save_model(folder / family, family)
    tiny_language.save_model(folder / "qwen3", "qwen3", attention_dropout=0.0)
    tiny_language.save_model(folder / "half", "llama")
    tiny_language.model("llama", max_position_embeddings=256).bfloat16().save_pretrained(folder / "half")


def job(model):
    rows = tiny.rows(36) if model == "bert" else tiny_language.pairs(36)
    own = {"head_factor": 3} if model == "bert" else {}
    return {"data": rows[:25], "eval": rows[25:], "test": rows[20:], "model": model} | PLAIN | own


@contextmanager
def gradients():
    """Of each step that moves the weights."""
    found, update = [], Updater.update

    def noting(updater, lr, *rest):
        if lr:
            found.append(torch.cat([weight.grad.flatten() for weight in updater.parameters.values()]))
        update(updater, lr, *rest)

    with patch.object(Updater, "update", noting):
        yield found


def weights(folder):
    stored = load_file(Path(folder) / "model.safetensors")
    return torch.cat([stored[name].flatten() for name in sorted(stored)])


def assert_same_scores(run, alone):
    for split, scores in alone.metrics.items():
        assert run.metrics[split] == pytest.approx(scores, rel=1e-3, abs=1e-5)


def assert_same_steps(run, alone):
    for name in ("loss", "grad_norm"):
        found, expected = ([line[name] for line in tiny.log_of(one.path)] for one in (run, alone))
        assert found == pytest.approx(expected, rel=1e-4)
    assert_same_scores(run, alone)


def same_gradients(model, **settings):
    with gradients() as found:
        run = snugfit.train(out="team", **job(model) | settings)
    if not RANK:
        with gradients() as expected:
            alone = snugfit.train(out="alone", processes=1, **job(model) | settings)
        assert len(found) == len(expected) == 4
        assert max(map(tiny.distance, found, expected)) < 1e-5
        assert_same_scores(run, alone)
        assert f"{SIZE} processes" in tiny.record_of(run.path)["machine"]
    return run


def data_parallel():
    for model in ("bert", "t5", "llama"):
        same_gradients(model)
    same_gradients("llama", lora=True, micro_tokens=40)


def other_tasks():
    for rows in (tiny.tagged(36, words=20), tiny.questions(36, words=9)):
        given = job("bert") | {"data": rows[:25], "eval": rows[25:], "test": rows[20:], "max_length": 16}
        run = snugfit.train(out="team", **given)
        if not RANK:
            assert_same_scores(run, snugfit.train(out="alone", processes=1, **given))


def search():
    rows = tiny.searches(36)
    given = PLAIN | {"data": rows[:25], "eval": rows[25:], "test": rows[20:], "model": "bert", "hard_negatives": 2}
    for own in ({"query_prompt": "w7 "}, {"task": "reranking"}, {"shard": "fsdp", "micro_tokens": 60}):
        run = snugfit.train(out="team", **given | own)
        found = (
            [*snugfit.Run("team", "cpu", processes=SIZE).predict_rows(rows, text="query", as_query=True)]
            if "query_prompt" in own
            else []
        )
        if not RANK:
            assert_same_steps(run, alone := snugfit.train(out="alone", processes=1, **given | own | {"shard": None}))
            for row, prediction in zip(rows, found, strict=False):
                assert prediction["embedding"] == pytest.approx(alone.embed(row["query"], as_query=True), abs=1e-4)


def alignment():
    rows = tiny_language.preferences(16)
    given = PLAIN | {"data": rows[:9], "eval": rows[9:], "test": rows[11:], "model": "qwen3"}
    sampling = {"task": "grpo", "reward": tiny_language.vowels, "max_target_length": 4, "group_size": 3}
    for own in ({"shard": "fsdp"}, {"method": "kto"}, {"method": "orpo"}, {"task": "reward"}, sampling):
        run = snugfit.train(out="team", **given | own)
        if not RANK:
            assert_same_steps(run, snugfit.train(out="alone", processes=1, **given | own | {"shard": None}))


def media():
    for name in ("image-classification", "speech-recognition by wav2vec2", "image-chat"):
        if not RANK:
            made = tiny_media.job(name, Path(name).absolute())
        rows, settings = joined().tell(None if RANK else made)
        given = PLAIN | settings | {"data": rows[:-3], "eval": rows[-3:], "test": rows[-3:], "batch_size": 4}
        run = snugfit.train(out="team", **given)
        if not RANK:
            assert_same_steps(run, snugfit.train(out="alone", processes=1, **given))


def stream():
    """Only the leader's is read."""
    seen = []
    rows = (row for row in tiny.rows(25, seed=RANK))
    snugfit.train(out="team", **job("bert") | {"data": rows}, callbacks=[lambda step: seen.extend(step.row_ids)])
    assert sorted(seen) == ([] if RANK else list(range(25)))


def out_of_memory():
    """In the middle of a backward pass, in the last process alone."""
    allocator, backward = Allocator([40]), StepRunner.backward

    def failing(passes, *given):
        if RANK < SIZE - 1 or given[1].step != 1 or passes.process_group.size == 1:
            return backward(passes, *given)
        with allocator:
            return backward(passes, *given)

    with patch.object(StepRunner, "backward", failing):
        run = same_gradients("bert")
    assert allocator.failed_in == ["backward"] * (RANK == SIZE - 1)
    assert RANK or [line.get("retries") for line in tiny.log_of(run.path)] == [None, 1, None, None]


@contextmanager
def early_sums():
    """For each layer that is sent, whether a backward pass was running. The tiny matrices count as large."""
    found, send = [], overlap.Overlap._send_next

    def noting(sums):
        found.append(torch._C._current_graph_task_id() >= 0)
        send(sums)

    with patch.object(overlap, "SMALL", 1), patch.object(overlap.Overlap, "_send_next", noting):
        yield found


def overlapped():
    for model, more in (("bert", {}), ("t5", {"micro_tokens": 40, "recompute": True}), ("llama", {"lora": True})):
        with early_sums() as in_backward:
            same_gradients(model, **more)
        # LoRA's matrices travel with the small weights. In the last step, the other processes have no rows.
        assert not in_backward if more.get("lora") else all(in_backward[: len(in_backward) * 3 // 4]) and in_backward


def out_of_memory_while_summing():
    """The last process fails once it has sent a layer, so the others' sums are spoilt too."""
    send, failed = overlap.Overlap._send_next, []

    def failing(sums):
        send(sums)
        if RANK == SIZE - 1 and not failed:
            failed.append(torch._C._current_graph_task_id() >= 0)
            raise torch.OutOfMemoryError("out of memory")

    with patch.object(overlap, "SMALL", 1), patch.object(overlap.Overlap, "_send_next", failing):
        run = same_gradients("bert")
    assert failed == [True] * (RANK == SIZE - 1)
    assert RANK or [line.get("retries") for line in tiny.log_of(run.path)] == [1, None, None, None]


def mistakes():
    with pytest.raises(snugfit.DataError, match="absent"):
        snugfit.train("absent.csv", out="none")
    with pytest.raises(ZeroDivisionError):
        snugfit.train(out="team", **job("bert"), callbacks=[lambda step: step.step == 2 and 1 / 0])
    assert RANK or [path.name for path in Path("team/checkpoints").iterdir()] == ["step-00000002"]


def stopped(out="stopped", model="bert", base=None, **settings):
    given = job(model) | {
        "model": base or model,
        "optimizer": "adamw",
        "lr": 1e-3,
        "epochs": 2,
        "keep_best": True,
        "eval_every": 2,
    }
    with pytest.raises(snugfit.Stopped, match="SIGTERM after step 3"):
        stop = [lambda step: step.step == 3 and signal.raise_signal(signal.SIGTERM)]
        snugfit.train(out=out, callbacks=stop, **given | settings)
    return {name: given[name] for name in given if name != "overwrite"}


def resumed(out, given, **settings):
    run = snugfit.train(out=out, resume=True, **given | settings)
    if not RANK:
        alone = snugfit.train(out="alone", overwrite=True, processes=1, **given)
        assert_same_steps(run, alone)
    return run


def same_as_stock(way, given, speedups):
    """With SGD, the change in the weights is the sum of the gradients."""
    run = snugfit.train(out="team", shard=way, **given)
    if not RANK:
        alone = snugfit.train(out="alone", processes=1, speedups=False, **given)
        found, expected = weights("team/model"), weights("alone/model")
        start = weights(given["model"]).float() if len(weights(given["model"])) == len(found) else 0
        assert tiny.distance(found - start, expected - start) < 1e-4
        assert_same_steps(run, alone)
        records = [tiny.record_of(one.path) for one in (run, alone)]
        assert records[0]["speedups"] == speedups
        assert (records[0]["plan"]["shard"], records[0]["plan"]["parameters"]) == (
            way,
            records[1]["plan"]["parameters"],
        )


def sharded(way):
    given = job("qwen3" if way == "tensor" else "llama") | {"micro_tokens": 60, "weight_decay": 0, "clip_norm": 0}
    same_as_stock(way, given, ["packing", "chunked loss", "shared prefixes"])
    with patch.object(cpu, "NARROWEST", 1):
        given |= {"precision": "fp32"}
        more = {"clip_norm": 0.1, "recompute": True, "offload": way != "tensor"}
        same_as_stock(way, given | more, ["packing", "chunked loss", *KERNELS, "shared prefixes"])
    # Each reads the other's checkpoint.
    halted = stopped("team", given["model"], shard=way)
    if not RANK and not way.startswith("zero"):
        newest = max(Path("team/checkpoints").glob("step-*"))
        parts = {f"parts/{path.name}" for path in newest.glob("parts/*")}
        assert len(parts) == SIZE
        assert parts < json.loads((newest / "checksums.json").read_text()).keys()
    resumed("team", halted, shard="none")
    resumed("team", stopped("team", given["model"]), shard=way)


def fsdp():
    sharded("fsdp")
    resumed("team", stopped("team"), shard="fsdp")
    same_as_stock("fsdp", job("bert"), ["packing", "row slicing"])
    with patch.object(cpu, "NARROWEST", 1):
        for given, more in ((job("t5"), []), (job("half") | {"lora": True}, ["shared prefixes"])):
            same_as_stock("fsdp", given | {"precision": "fp32"}, ["packing", "chunked loss", *KERNELS, *more])


def fsdp_in_half_precision():
    """The weights are gathered in bf16, and updated in fp32: in a CPU's layers, and in the fused ones of a GPU."""
    for name, kernels, more in (("layer", None, {}), ("fused_layer", TWINS, {"recompute": True})):
        given, kinds, layer = job("llama") | {"precision": "bf16", "test": None} | more, set(), getattr(Llama, name)

        def noting(family, module, *rest, kinds=kinds, layer=layer):
            kinds.update([module.mlp.up_proj.weight.dtype] * hasattr(module, "reshard"))
            return layer(family, module, *rest)

        target = Target(torch.device("cpu"), kernels, "bf16")
        with patch.object(Llama, name, noting), patch.object(ModelMemory, "target", target):
            snugfit.train(out="team", shard="fsdp", **given)
        assert kinds == {torch.bfloat16}
        if not RANK:
            snugfit.train(out="alone", processes=1, speedups=False, **given | {"precision": "fp32"})
            start = weights("llama")
            assert tiny.distance(weights("team/model") - start, weights("alone/model") - start) < 3e-2


def fsdp_shares_evaluation():
    """Answers of unequal lengths, so the processes make different numbers of passes."""
    rows, prediction = [], TextGenerator.prediction

    def noting(writer, request, *ids):
        rows.append(request.number)
        return prediction(writer, request, *ids)

    given = job("t5") | {"test": None, "max_steps": 1, "epochs": None, "micro_tokens": 40}
    with patch.object(TextGenerator, "prediction", noting):
        snugfit.train(out="team", shard="fsdp", **given)
    shares = joined().gather(set(rows))
    assert all(shares)
    assert sorted(row for share in shares for row in share) == list(range(11))
    # Only one process has a row to score before the first step.
    given = job("llama") | {"test": None, "max_steps": 2, "epochs": None, "eval": tiny_language.pairs(1)}
    assert snugfit.train(out="one-row", shard="fsdp", **given).finished


def tensor():
    sharded("tensor")


def zero():
    for stage in (1, 2, 3):
        sharded(f"zero{stage}")


def exact_evaluation():
    classifier = snugfit.train(out="team", **job("bert"))
    for model, rows, options in (
        (classifier, tiny.rows(1001, seed=2), {}),
        ("t5", tiny_language.pairs(41), {"max_new_tokens": 6, "temperature": 1.0}),
    ):
        shared = snugfit.load(model, device="cpu", processes=SIZE)
        found, scores = list(shared.predict_rows(rows, **options)), shared.evaluate(rows, **options)
        if not RANK:
            alone = snugfit.load(model, device="cpu")
            for own, other in zip(found, alone.predict_rows(rows, **options), strict=True):
                assert own.pop("probabilities", 0) == pytest.approx(other.pop("probabilities", 0), abs=1e-6)
                assert own.pop("score", 0) == pytest.approx(other.pop("score", 0), abs=1e-6)
                assert own == other
            assert scores == pytest.approx(alone.evaluate(rows, **options), rel=1e-5)


def coupled_rows():
    for tokens in (999, 30):
        assert_gives_the_whole_batchs_gradient(InBatchNegatives(), [tokens], joined())


def own_disks():
    """The other machine has a folder of the run's name, with another model in it."""
    Path(f"machine-{RANK}").mkdir()
    with chdir(f"machine-{RANK}"):
        given = job("bert") | {"model": "../bert"}
        if RANK:
            snugfit.train(out="team", processes=1, **given | {"lr": 1.0})
            os.utime("team/model/model.safetensors", (0, 0))
        resumed("team", stopped("team", "bert", base="../bert"))
        resumed("cut", stopped("cut", "bert", base="../bert", shard="fsdp"), shard="fsdp")
        assert not RANK or not Path("cut").exists()


def planned_sharding():
    """With no room for the whole model, and no word on --shard."""
    whole = ModelMemory.training

    def heavy(memory, *given):
        return replace(whole(memory, *given), optimizer=20 * 2**30)

    with patch.object(ModelMemory, "training", heavy):
        run = snugfit.train(out="team", memory="16GiB", **job("llama"))
    assert tiny.record_of(run.path)["execution"]["shard"] == "fsdp"


def sagemaker_job():
    for degree, model, way in ((2, "qwen3", "tensor"), (2, "bert", "fsdp"), (1, "bert", None)):
        with patch.dict(os.environ, SM_HP_MP_PARAMETERS=json.dumps({"tensor_parallel_degree": degree, "ddp": True})):
            run = snugfit.train(out="team", **job(model) | {"test": None})
        assert tiny.record_of(run.path)["execution"]["shard"] == way


def trainer_script():
    """Two processes with batches of 8 are one that accumulates two, whether or not the batches can be cut."""
    from tests.compat import test_compat

    whole = {"compute_loss_func": lambda found, labels, **_: found.logits.square().mean()}
    for parts in ({}, whole):
        given = {"parts": parts, "save_steps": 3, "rows": test_compat.ROWS[:20]}
        model = tiny.classifier("bert")
        model.classifier.bias.data += RANK
        with early_sums() as in_backward:
            process_group = test_compat.trained(model=model, **given)
        assert any(in_backward) == (parts is not whole)
        with process_group.args.main_process_first():
            assert Path("snugfit.compat/checkpoint-4").is_dir()
        found = process_group.predict(test_compat.ROWS).predictions
        with (
            patch("snugfit.utils.launchers.place", lambda: None),
            patch("snugfit.compat.machine.joined", ProcessGroup),
        ):
            given |= {"output_dir": f"alone-{RANK}", "gradient_accumulation_steps": 2}
            alone = test_compat.trained(model=tiny.classifier("bert"), **given)
            assert test_compat.losses(process_group) == pytest.approx(test_compat.losses(alone), rel=1e-4)
            assert found == pytest.approx(alone.predict(test_compat.ROWS).predictions, abs=1e-4)


def on_xla():
    run = snugfit.train(out="team", **job("bert") | {"device": "xla"})
    if not RANK:
        alone = snugfit.train(out="alone", processes=1, **job("bert"))
        assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(alone.path), rel=1e-5)
        assert_same_scores(run, alone)


def killed():
    """The first attempt loses a process after step 3. torchrun then starts all again."""
    update, steps = Updater.update, []

    def dying(updater, lr, *rest):
        steps.extend([lr] * bool(lr))
        if RANK == 1 and len(steps) == 4 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        update(updater, lr, *rest)

    given = {name: value for name, value in job("bert").items() if name != "overwrite"} | {"epochs": 2}
    with patch.object(Updater, "update", dying):
        snugfit.train(out="killed", resume=True, checkpoint_every=1, **given)
    if not RANK:
        Path("steps.json").write_text(json.dumps(len(steps)))
        snugfit.train(out="alone", overwrite=True, processes=1, **given)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    # Every run collects garbage, and need not search again what outlived the last search: mostly the libraries.
    gc.callbacks.append(lambda phase, pass_: phase == "stop" and pass_["generation"] == 2 and gc.freeze())
    for case in sys.argv[2:]:
        (globals().get(case) or getattr(import_module("tests.distributed.sharded_scripts"), case))()
        print(f"passed {case}.", flush=True)
