"""Every GPU check and benchmark, with no network, downloaded model or data: python -m benchmarks.gpu [PART...]"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

import snugfit
from benchmarks import jobs
from benchmarks.harness import GIB, measure, print_table, watch
from benchmarks.jobs import Job
from snugfit.config.values import size
from tests import tiny

SMALL_GPU = int(3.81 * GIB)
T5_BASE = {"model_type": "t5", "vocab_size": 32128, "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
T5_BASE |= {"pad_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
CHECKS = [
    "speedups",
    "spans",
    "training",
    "tasks",
    "fit",
    "recovery",
    "language_parity",
    "language_training",
    "partial_training",
    "fixed_shapes",
]
# Takes all but this many bytes of the GPU on the first line of its input, and lets go on the second.
TENANT = """
import sys, torch
torch.zeros(1, device="cuda"); print(flush=True)
leave = int(input())
held = torch.empty(torch.cuda.mem_get_info()[0] - leave, dtype=torch.uint8, device="cuda"); print(flush=True)
input()
"""


def founding_jobs(folder: Path) -> tuple[Job, Job]:
    """DeBERTa-v3-small and DistilBERT with random weights, on made-up rows as long and as varied as the tweets."""
    histogram = json.loads((Path(__file__).parent / "lengths.json").read_text())["tweeteval-emotion"]
    generator, words = random.Random(0), [f"w{n}" for n in range(histogram["distinct_tokens"])]
    lengths = jobs.lengths_of("tweeteval-emotion")
    rows = [{"text": " ".join(generator.choices(words, k=n - 2)), "label": generator.choice("abcd")} for n in lengths]
    data, tokenizer = jobs.write_csv(folder / "rows.csv", rows), tiny.tokenizer(tiny.VOCABULARY[:4] + words)
    deberta = jobs.random_model(folder / "deberta", {**jobs.DEBERTA_CONFIG, "pad_token_id": 1}, tokenizer)
    distilbert = jobs.random_model(folder / "distilbert", {"model_type": "distilbert", "pad_token_id": 1}, tokenizer)
    return Job(deberta, data, 128, steps=60, warm_steps=20), Job(distilbert, data, 32, steps=154, warm_steps=77)


def cells(result: dict) -> list[str]:
    if "error" in result:
        return [f"failed: {result['error'][:200]}", ""]
    return [f"{result['speed']:.0f}", f"{result['peak_bytes'] / GIB:.2f}"]


def squad_job(folder: Path, config: dict = T5_BASE) -> Job:
    """t5-base with random weights, on made-up rows as long as SQuAD's."""
    generator, words = random.Random(0), [f"w{n}" for n in range(config["vocab_size"] - 4)]
    lengths = zip(jobs.lengths_of("squad"), jobs.lengths_of("squad", "rows_by_target_length"), strict=True)
    texts = ([" ".join(generator.choices(words, k=max(1, n - 2))) for n in pair] for pair in lengths)
    data = jobs.write_csv(folder / "squad.csv", [{"prompt": source, "completion": target} for source, target in texts])
    tokenizer = tiny.tokenizer(tiny.VOCABULARY[:4] + words)
    tokenizer.eos_token = "[SEP]"
    AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder / "t5-base")
    tokenizer.save_pretrained(folder / "t5-base")
    return Job(str(folder / "t5-base"), data, 64, steps=100, warm_steps=50)


def compare(job: Job, peer: str, **settings) -> list[list[str]]:
    ways = {"peer": (peer, {}), "peer, length-grouped": (peer, {"sampling": "group_by_length"})}
    ways |= {"snugfit": ("ours", settings), "snugfit, --fixed-shapes": ("ours", settings | {"fixed_shapes": True})}
    results = {label: measure(contender, job, **options) for label, (contender, options) in ways.items()}
    best = max(results[label].get("speed", 1e-9) for label in ways if label.startswith("peer"))
    name = f"{Path(job.model).name}, batch {job.batch_size}"
    return [[name, label, *cells(result), f"{result.get('speed', 0) / best:.2f}"] for label, result in results.items()]


def show(rows: list[list[str]]) -> bool:
    print_table(["job", "run by", "rows/s", "peak GiB", "against the peer's best"], rows)
    return not any("failed" in row[2] for row in rows)


def speed(deberta: Job, distilbert: Job) -> bool:
    return show(compare(deberta, "peer") + compare(distilbert, "peer"))


def t5(job: Job, _: Job) -> bool:
    return show(compare(squad_job(Path(job.train).parent), "language_peer", max_target_length=16))


def budgets(job: Job, _: Job) -> bool:
    """The founding job, to its end, on a small GPU and in the least that snugfit says it needs."""
    job = replace(job, steps=None, warm_steps=1, test=job.train)
    refused = least_budget(job)
    cases = {
        "peer, capped at 3.81 GiB": ("peer", {"allocator_cap": SMALL_GPU}),
        "snugfit, capped at 3.81 GiB": ("ours", {"allocator_cap": SMALL_GPU}),
        "snugfit, --memory 1.25GiB": ("ours", {"memory": "1.25GiB"}),
        f"snugfit, --memory {refused}": ("ours", {"memory": refused}),
    }
    with ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(lambda case: measure(case[0], job, **case[1]), cases.values()))
    rows = [[label, cells(result)[1] or cells(result)[0]] for label, result in zip(cases, results, strict=True)]
    print_table(["founding job", "peak GiB"], rows)
    limits = (SMALL_GPU, size("1.25GiB"), size(refused))
    return all(result.get("peak_bytes", limit + 1) <= limit for result, limit in zip(results[1:], limits, strict=True))


def least_budget(job: Job) -> str:
    options = ["--model", job.model, "--batch-size", job.batch_size, "--eval-size", 0, "--memory", "8MiB"]
    return re.search(
        r"least that works is --memory (\S+B)", watch("-m", "snugfit", "plan", job.train, *options).stderr
    )[1]


def tenant(job: Job, _: Job) -> bool:
    """Another process takes the GPU's memory from step 3 to step 8."""
    other = subprocess.Popen([sys.executable, "-c", TENANT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def intrude(step: snugfit.Step) -> None:
        if step.step == 3:
            torch.cuda.empty_cache()
            print(300 * 2**20, file=other.stdin, flush=True)
            other.stdout.readline()
        elif step.step == 8:
            other.communicate("\n")

    def run(*callbacks) -> list[snugfit.Step]:
        steps = []
        with tempfile.TemporaryDirectory() as out:
            settings = {"batch_size": 128, "max_steps": 40, "precision": "fp32", "lr": 1e-5, "eval_size": 0}
            snugfit.train(
                job.train, model=job.model, out=out, callbacks=[steps.append, *callbacks], quiet=True, **settings
            )
        return steps

    try:
        calm = run()
        other.stdout.readline()
        disturbed = run(intrude)
    finally:
        other.kill()
    retries = {step.step: step.retries for step in disturbed if step.retries}
    worst = max(abs(a.loss / b.loss - 1) for a, b in zip(calm, disturbed, strict=True))
    print(f"Another tenant: retries by step {retries}; the losses differ from a calm run's by {worst:.1e} at most.")
    return bool(retries) and worst < 1e-4


def checks(*_: Job) -> bool:
    environment = os.environ | {"SNUGFIT_TEST_DEVICE": "cuda"}

    def run(name: str) -> int:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            f"tests/test_{name}.py",
        ]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        print(f"{name}: {done.stdout[-2500:] if done.returncode else done.stdout.splitlines()[-1]}", flush=True)
        return done.returncode

    with ThreadPoolExecutor(len(CHECKS)) as pool:
        return not any(list(pool.map(run, CHECKS)))


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("This command needs a CUDA device.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # Where the libraries cannot cache their bytecode, each of the many processes would compile them again.
        os.environ |= {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "PYTHONDONTWRITEBYTECODE": ""}
        founding = founding_jobs(Path(folder))

        def run(part) -> bool:
            if sys.argv[1:] and part.__name__ not in sys.argv[1:]:
                return True
            started, held = time.monotonic(), part(*founding)
            print(
                f"{part.__name__}: {'passed' if held else 'FAILED'} in {time.monotonic() - started:.0f} s", flush=True
            )
            return held

        with ThreadPoolExecutor() as pool:
            results = list(pool.map(run, [checks, budgets]))
        # These are timed, or fill the GPU, so each runs alone.
        results += [run(speed), run(t5), run(tenant)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
