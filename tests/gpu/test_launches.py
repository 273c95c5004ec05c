"""What a steady step costs the host. The models are narrow, since only their depth decides the number of launches."""

import random
from collections import Counter
from itertools import pairwise

import pytest
import transformers
from peft import LoraConfig, get_peft_model

from snugfit.kernels import Kernels, verdicts
from snugfit.runtime.device import Device
from tests import tiny, tiny_language

STEPS = 12
# For each job: its family, its batch, and what makes it as deep as the real model.
JOBS = {
    "DistilBERT": ("distilbert", 32, {"num_hidden_layers": 6}),
    "DeBERTa-v3-small": ("deberta-v3", 128, {"num_hidden_layers": 6}),
    "t5-small": ("t5", 8, {"num_hidden_layers": 6, "num_decoder_layers": 6}),
    "SmolLM2-135M with LoRA": ("llama", 8, {"num_hidden_layers": 30}),
}


@pytest.fixture(params=JOBS)
def job(request, tmp_path, card, monkeypatch):
    """Triton's kernels are counted and not run, so they are taken on trust."""
    card.runs_kernels = False
    monkeypatch.setattr(
        "snugfit.training.run_spec.proven", lambda *given: Kernels(frozenset(verdicts.candidates(*given)))
    )
    monkeypatch.setattr("snugfit.training.pipeline.start_trials", lambda *_: None)
    monkeypatch.setattr("snugfit.speedups.tuning._Comparison._excess", lambda *_: 0.0)
    family, batch, depth = JOBS[request.param]
    generator, writes = random.Random(0), family in ("t5", "llama")

    def text(mean):
        return " ".join(
            f"w{generator.randrange(20)}" for _ in range(min(50, 1 + int(generator.gammavariate(5, mean / 5))))
        )

    rows = [
        {"prompt": text(25), "completion": text(4)} if writes else {"text": text(10), "label": "abcd"[n % 4]}
        for n in range(batch * STEPS)
    ]
    model = (tiny_language if writes else tiny).save_model(tmp_path / "base", family, **depth)
    return rows, {"model": model, "batch_size": batch, "lora": family == "llama", "epochs": 1, "eval_size": 0}


def between(counts):
    """The launches and syncs of each step but the first."""
    return [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(counts)]


def our_steps(train, card, rows, settings):
    counts = []
    train(rows, callbacks=[lambda _: counts.append((Counter(card.launches), Counter(card.syncs)))], **settings)
    return between(counts)


def trainer_launches(card, folder, rows, settings):
    """Those of its third step, with fused AdamW in the precision that snugfit takes."""
    name, writes, counts = settings["model"], "prompt" in rows[0], []
    tokenizer, is_t5 = transformers.AutoTokenizer.from_pretrained(name), writes and not settings["lora"]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if is_t5:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, use_kernels=False)
        encoded = [dict(tokenizer(row["prompt"], text_target=row["completion"])) for row in rows]
    elif writes:
        model = get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False),
            LoraConfig(r=16, target_modules="all-linear"),
        )
        encoded = [dict(tokenizer(row["prompt"], text_target=row["prompt"])) for row in rows]
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=4, use_kernels=False)
        encoded = [{**tokenizer(row["text"]), "label": "abcd".index(row["label"])} for row in rows]

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(card.launches.total())

    precision = Device("cuda").default_precision(overflows_fp16=is_t5)
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=settings["batch_size"], max_steps=3, optim="adamw_torch_fused",
        bf16=precision == "bf16", fp16=precision == "fp16", report_to="none", save_strategy="no",
    )  # fmt: skip
    arguments._n_gpu = 1
    collator = (transformers.DataCollatorForSeq2Seq if writes else transformers.DataCollatorWithPadding)(tokenizer)
    transformers.Trainer(model, arguments, collator, encoded, callbacks=[Counting()]).train()
    return counts[2] - counts[1]


def test_a_step_has_at_most_30_launches_outside_graphs_and_one_sync(train, card, job):
    steps = our_steps(train, card, *job)
    print(f"\nWith graphs: {dict(max((launches for launches, _ in steps), key=Counter.total))}")
    assert len(steps) == STEPS - 1
    for launches, syncs in steps:
        assert launches.pop("graph") == 2
        assert launches.total() <= 30
        assert syncs.total() == 1


def test_without_graphs_a_step_has_fewer_launches_than_trainers(train, card, job, tmp_path):
    rows, settings = job
    steps = our_steps(train, card, rows, settings | {"fixed_shapes": False, "epochs": None, "max_steps": 3})
    ours, peer = max(launches.total() for launches, _ in steps), trainer_launches(card, tmp_path / "peer", *job)
    print(f"\nWithout graphs: {ours} launches, and Trainer {peer}; {steps[-1][0].most_common(12)}")
    assert ours < peer
    assert all(syncs.total() == 1 for _, syncs in steps)
