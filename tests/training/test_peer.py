"""With dropout off and the same batches, training follows transformers.Trainer."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, Trainer, TrainingArguments

from tests import tiny

STEPS = 20
# transformers gives a Qwen2 model its own kind of tokenizer, which cannot read the tiny one.
CASES = [(family, "adamw", "cosine", 0.0) for family in tiny.TUNED if family != "qwen2"] + [
    ("bert", "adafactor", "linear", 0.0),
    ("bert", "sgd", "constant", 0.0),
    ("distilbert", "adamw", "linear", 0.1),
]


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize(("family", "optimizer", "schedule", "smoothing"), CASES)
def test_twenty_steps_follow_the_peers_losses(train, tmp_path, family, optimizer, schedule, smoothing):
    rates = {name: 0.0 for name, value in tiny.config(family).to_dict().items() if "drop" in name and value}
    start = tiny.classifier(family, id2label=dict(enumerate(sorted(tiny.COLOURS))), **rates)
    start.save_pretrained(tmp_path / "start")
    tokenizer, rows, seen = tiny.tokenizer(), tiny.rows(), []
    tokenizer.save_pretrained(tmp_path / "start")
    recipe = {"optimizer": optimizer, "schedule": schedule, "label_smoothing": smoothing, "weight_decay": 0.1}
    train(rows, model=tmp_path / "start", max_steps=STEPS, eval_size=0, device="cpu", callbacks=[seen.append], **recipe)

    arguments = TrainingArguments(
        tmp_path / "peer",
        per_device_train_batch_size=8,
        max_steps=STEPS,
        learning_rate=3e-3,
        warmup_steps=2,
        weight_decay=0.1,
        optim={"adamw": "adamw_torch"}.get(optimizer, optimizer),
        lr_scheduler_type={"constant": "constant_with_warmup"}.get(schedule, schedule),
        label_smoothing_factor=smoothing,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    batches = [rows[n] for step in seen for n in step.row_ids]
    encoded = [{**tokenizer(row["text"]), "label": sorted(tiny.COLOURS).index(row["label"])} for row in batches]
    peer_model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "start")
    peer = InOrder(peer_model, arguments, DataCollatorWithPadding(tokenizer), encoded)
    peer.train()
    history = peer.state.log_history[:STEPS]
    for ours, theirs in (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")):
        np.testing.assert_allclose([getattr(step, ours) for step in seen], [h[theirs] for h in history], rtol=1e-4)
