"""snugfit's FLOPs utilization: a job's necessary matmul work a second, as a share of the CPU's peak rate.

The peak is the rate of a large matrix product, measured between the job's steps. The target is 90% for training an
encoder, and 80% for the other jobs.
"""

import statistics
import time
from functools import partial
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

import snugfit
from benchmarks import cpu, jobs, language, markdown
from benchmarks.data.rows import read_csv, records
from benchmarks.harness import measure_or_exit
from benchmarks.jobs import Job
from benchmarks.peak import Probe
from snugfit.kernels.cpu import gains_from_bf16

LORA_RANK = 16
PREDICTED_AT_ONCE = 240
TITLES = {
    "deberta": "Training DeBERTa-v3-small on tweets",
    "distilbert": "Training DistilBERT on tweets",
    "t5": "Training t5-small on SQuAD",
    "gpt2": "Training distilgpt2 on GSM8K",
    "gpt2-lora": f"Training distilgpt2 on GSM8K, LoRA of rank {LORA_RANK}",
    "predict": "Predicting tweets with DistilBERT",
}


def encoder_work(model: str, texts: list[str]) -> float:
    """The necessary matmul work to train on a mean row: 6 operations for each weight that each token must pass through.

    Only the first token passes through the last layer, but for DeBERTa's keys and values.
    """
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or config.hidden_dim
    layer = 4 * width**2 + 2 * width * inner
    products = 2 + len(getattr(config, "pos_att_type", ()))
    last_layer = 2 * width**2 if products > 2 else 0
    lengths = map(len, tokenizer(texts)["input_ids"])
    return 6 * statistics.mean(
        (layers - 1) * (n * layer + products * width * n**2) + (n - 1) * last_layer + layer + products * width * n
        for n in lengths
    )


def figures_of(work_per_row: float, speed: float, rate: float) -> dict:
    return {"rows_a_second": speed, "matmul_gflops": rate / 1e9, "share_of_limit": speed * work_per_row / rate}


def training(job: Job, work_per_row: float, **settings) -> dict:
    def measured(precision: str) -> dict:
        result = measure_or_exit("ours", job, probes=True, precision=precision, **settings)
        return figures_of(work_per_row, result["speed"], result["peak_rate"])

    return measured("fp32") | ({"bf16": measured("bf16")} if gains_from_bf16() else {})


def encoder(name: str, folder: Path) -> dict:
    job = cpu.speed_job(folder, name)
    return training(job, encoder_work(job.model, [row["text"] for row in read_csv(job.train)]))


def t5(folder: Path) -> dict:
    return training(*language.t5_job(folder), max_target_length=jobs.TARGET_TOKENS)


def gpt2(folder: Path) -> dict:
    return training(*language.gpt2_job(folder))


def gpt2_lora(folder: Path) -> dict:
    return training(*language.gpt2_job(folder, LORA_RANK), lora=True, lora_rank=LORA_RANK)


def predict(folder: Path) -> dict:
    texts = [row["text"] for row in records(jobs.TEST_TWEETS)]
    probe, model = Probe("fp32"), snugfit.load(jobs.SST2_CLASSIFIER, device="cpu")
    model.predict(texts[:32])
    for start in range(0, len(texts), PREDICTED_AT_ONCE):
        started = time.perf_counter()
        model.predict(texts[start : start + PREDICTED_AT_ONCE])
        probe.count(time.perf_counter() - started)
    return figures_of(encoder_work(jobs.SST2_CLASSIFIER, texts) / 3, len(texts) / probe.seconds, probe.rate)


def table(figures: dict) -> str:
    def cells(precision: str, own: dict) -> list[str]:
        speed = own["rows_a_second"]
        shown = f"{speed:.2f}" if speed < 10 else f"{speed:.1f}"
        return [precision, shown, f"{own['matmul_gflops']:.0f}", f"{own['share_of_limit']:.0%}"]

    rows = []
    for part, title in TITLES.items():
        own = figures[part]
        rows += markdown.under(title, [cells("fp32", own), *([cells("bf16", own["bf16"])] if "bf16" in own else [])])
    return markdown.table(["Job", "Precision", "Rows/s", "CPU's peak, GFLOP/s", "Utilization"], rows)


PARTS = {
    "deberta": partial(encoder, "deberta"),
    "distilbert": partial(encoder, "distilbert"),
    "t5": t5,
    "gpt2": gpt2,
    "gpt2-lora": gpt2_lora,
    "predict": predict,
}
BLOCKS = {"table": table}
