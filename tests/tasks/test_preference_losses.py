"""One step of each method against TRL's trainer for it: the same loss and the same gradient."""

import pytest
import torch
import transformers

from snugfit.tasks.alignment import preference
from tests import tiny, tiny_language

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
ROWS = tiny_language.preferences(6)
# The plain template, without the line break after an answer's end, which TRL would train too.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '</s>' if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


def turn(role, text):
    return [{"role": role, "content": text}]


def as_messages(row):
    return {name: turn("user" if name == "prompt" else "assistant", text) for name, text in row.items()}


def trainer_for(method, base, out):
    common = {"output_dir": out, "per_device_train_batch_size": 12, "max_steps": 2, "optim": "sgd", "bf16": False}
    common |= {"learning_rate": 0.3, "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1}
    common |= {"report_to": "none", "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    rows, tokenizer = [*map(as_messages, ROWS)], transformers.AutoTokenizer.from_pretrained(base)
    if method == "kto":  # In this order, each answer's KL term has the same side of the pair before.
        sides = [(side, side == "chosen") for side in ("chosen", "rejected")]
        rows = [
            {"prompt": row["prompt"], "completion": row[side], "label": good} for side, good in sides for row in rows
        ]
    if method in ("simpo", "orpo"):
        rows = [
            {name: text if name != "prompt" else f"user: {text}\nassistant: " for name, text in row.items()}
            for row in ROWS
        ]
        tokenizer.bos_token, tokenizer.pad_token = None, "<pad>"
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if method == "reward":
        return trl.RewardTrainer(base, trl.RewardConfig(**common), **given)
    if method in ("dpo", "ipo"):
        return trl.DPOTrainer(
            base, args=trl.DPOConfig(loss_type=[method.replace("dpo", "sigmoid")], beta=0.5, **common), **given
        )
    if method == "kto":
        return trl.KTOTrainer(base, args=trl.KTOConfig(beta=0.5, **common), **given)
    from trl.experimental import cpo, orpo

    if method == "orpo":
        return orpo.ORPOTrainer(model, orpo.ORPOConfig(beta=0.5, **common), **given)
    return cpo.CPOTrainer(model, cpo.CPOConfig(loss_type="simpo", cpo_alpha=0, beta=0.5, **common), **given)


def weights(model):
    return torch.cat([weight.detach().flatten() for _, weight in sorted(model.named_parameters())])


@pytest.mark.parametrize("method", ["dpo", "ipo", "simpo", "orpo", "kto", "reward"])
def test_two_steps_give_trls_losses_and_weights_under_any_split(method, train, tmp_path, monkeypatch):
    base = tiny_language.save_model(tmp_path / "base", "llama", TEMPLATE, attention_dropout=0.0)
    loader, task = transformers.AutoModelForCausalLM, {"method": method, "beta": 0.5}
    if method == "reward":
        loader, task = transformers.AutoModelForSequenceClassification, {"task": "reward"}
        loader.from_pretrained(base, num_labels=1).save_pretrained(base)
        tokenizer = transformers.AutoTokenizer.from_pretrained(base, pad_token="<pad>")
        tokenizer.save_pretrained(base)
    rows = ROWS
    if method == "kto":
        rows = [
            {"prompt": r["prompt"], "completion": r[side], "label": side == "chosen"}
            for side in ("chosen", "rejected")
            for r in ROWS
        ]
        monkeypatch.setattr(preference.keys, "permutation", lambda count, *key: torch.arange(count).numpy())
    peer = trainer_for(method, base, str(tmp_path / "peer"))
    start = weights(loader.from_pretrained(base))
    peer.train()
    settings = {"optimizer": "sgd", "lr": 0.3, "schedule": "constant", "warmup": 0, "clip_norm": 0, "weight_decay": 0}
    settings |= {"model": base, "batch_size": 12, "max_steps": 2, "eval_size": 0, "precision": "fp32", **task}
    for name, changes in {"whole": {}, "cut": {"micro_tokens": 90, "recompute": True}}.items():
        run = train(rows, name, **settings, **changes)
        assert tiny.losses_of(run.path) == pytest.approx(
            [line["loss"] for line in peer.state.log_history[:2]], rel=1e-4
        )
        assert (
            tiny.distance(weights(loader.from_pretrained(run.path / "model")) - start, weights(peer.model) - start)
            < 2e-4
        )
