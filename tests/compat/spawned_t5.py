"""A script for transformers 2 on a TPU: spawned_t5.py ARGUMENTS.json. With `--alone` it does not spawn.

Each core writes what it saw to core-N.json.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import HfArgumentParser, T5ForConditionalGeneration, TrainerCallback

from snugfit.compat import DataCollator, Trainer, TrainingArguments


@dataclass
class ScriptArguments:
    model_name_or_path: str
    train_file_path: str
    valid_file_path: str


class Collator(DataCollator):
    def collate_batch(self, batch):
        stacked = {name: torch.stack([row[name] for row in batch]) for name in batch[0]}
        targets = stacked.pop("target_ids")
        return {**stacked, "lm_labels": targets.masked_fill(targets == 0, -100)}


class Compilations(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_save(self, args, state, control, **_):
        if args.device.type == "xla":
            from torch_xla.debug import metrics

            reads = [name for name in metrics.counter_names() if name.startswith("aten::")]
            self.counts.append([metrics.metric_data("CompileTime")[0], sum(map(metrics.counter_value, reads))])


def main(index):
    own, args = HfArgumentParser((ScriptArguments, TrainingArguments)).parse_json_file(sys.argv[1])
    model = T5ForConditionalGeneration.from_pretrained(own.model_name_or_path)
    rows, counter = [torch.load(path) for path in (own.train_file_path, own.valid_file_path)], Compilations()
    trainer = Trainer(model, args, Collator(), *rows, prediction_loss_only=True, callbacks=[counter])
    trainer.train(model_path=own.model_name_or_path)
    trainer.save_model()
    seen = {"history": trainer.state.log_history, "compilations": counter.counts, "device": str(model.device)}
    seen |= {"place": [args.process_index, args.world_size], "is_master": trainer.is_world_master()}
    Path(args.output_dir, f"core-{index}.json").write_text(json.dumps(seen))


if __name__ == "__main__" and "--alone" in sys.argv:
    main(0)
elif __name__ == "__main__":
    import torch_xla.distributed.xla_multiprocessing as xmp

    xmp.spawn(main, args=(), start_method="fork")
