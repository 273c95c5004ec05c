"""One contender of `benchmarks.alignment`, in a process of its own. It prints its pairs or steps a CPU second."""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks import jobs
from benchmarks.alignment import NEW_TOKENS, PAIRS, alike, right

GRPO_STEPS = 4


def ours(task: str, path: str, out: str) -> float:
    import snugfit
    from snugfit.tasks.alignment.preference import PreferenceTask

    ticks, precompute = [], PreferenceTask.precompute
    usual = {"model": jobs.SMOLLM, "lora": True, "batch_size": 8, "eval_size": 0, "precision": "fp32", "out": out}
    usual |= {"callbacks": [lambda step: ticks.append(time.process_time())]}
    if task == "grpo":
        snugfit.train(path, reward=[right, alike], max_target_length=NEW_TOKENS, max_steps=GRPO_STEPS, **usual)
        return (GRPO_STEPS - 1) / (ticks[-1] - ticks[0])
    with patch.object(
        PreferenceTask, "precompute", lambda *given: ticks.append(time.process_time()) or precompute(*given)
    ):
        snugfit.train(path, epochs=1, **usual)
    return PAIRS / (ticks[-1] - ticks[0])


def peer(task: str, path: str, out: str, settings: dict) -> float:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    ticks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *arguments, **keywords):
            ticks.append(time.process_time())

        on_step_end = on_train_begin

    rows = Dataset.from_list([json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()])
    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    given = {"train_dataset": rows, "peft_config": adapter, "callbacks": [Clock()]}
    usual = {"learning_rate": 1e-4, "bf16": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    usual |= {"model_init_kwargs": {"dtype": "float32", "use_kernels": False}} | settings
    if task == "dpo":
        trl.DPOTrainer(jobs.SMOLLM, args=trl.DPOConfig(out, num_train_epochs=1, **usual), **given).train()
        return PAIRS / (ticks[-1] - ticks[0])
    args = trl.GRPOConfig(
        out, per_device_train_batch_size=64, max_completion_length=NEW_TOKENS, max_steps=GRPO_STEPS, **usual
    )
    trl.GRPOTrainer(jobs.SMOLLM, [right, alike], args, **given).train()
    return (GRPO_STEPS - 1) / (ticks[-1] - ticks[1])


if __name__ == "__main__":
    *job, own = sys.argv[1:]
    print(json.dumps(ours(*job) if own == "null" else peer(*job, json.loads(own))))
