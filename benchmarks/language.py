"""The speed of generative models, beside their peers on the CPU."""

import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import snugfit
from benchmarks import jobs, markdown, side_by_side
from benchmarks.data.rows import read_csv, sample, write_csv
from benchmarks.harness import GIB, measure_or_exit
from benchmarks.jobs import SOURCE_TOKENS, TARGET_TOKENS, Job

QUESTIONS = 192
BATCH = 8
# The peer's length grouping sorts 50 batches at a time.
GROUPED_BATCHES, EVERY = 50, 5
# The rows of the peer's micro-batch under length grouping.
MICRO_BATCHES = (8, 4, 2)


def grouped_job(folder: Path, model: str, rows: list[dict], lengths: list[int]) -> Job:
    """Every fifth batch of one cycle of length grouping. Read in order, the file gives the peer those very batches."""
    ranked = [row for _, row in sorted(zip(lengths, rows, strict=True), key=lambda pair: -pair[0])]
    kept = [row for place, row in enumerate(ranked) if place // BATCH % EVERY == EVERY // 2]
    return Job(model, write_csv(folder / "rows.csv", kept), BATCH, steps=GROUPED_BATCHES // EVERY)


def compare(job: Job, peers: dict[str, dict], with_trl: bool = False, **settings) -> dict:
    """snugfit runs first and last, and its mean speed counts, since the machine's speed drifts."""
    first = measure_or_exit("ours", job, **settings)
    results = {label: measure_or_exit("language_peer", job, **options) for label, options in peers.items()}
    grouped = {}
    for rows in MICRO_BATCHES:
        grouped[rows] = measure_or_exit("language_peer", job, sampling="sequential", accumulation=BATCH // rows)
    fastest = max(grouped, key=lambda rows: grouped[rows]["speed"])
    results["Trainer at its best: length-grouped"] = grouped[fastest]
    if with_trl:
        results["TRL's SFTTrainer"] = measure_or_exit("language_peer", job, trl=True)
    last = measure_or_exit("ours", job, **settings)
    results["snugfit"] = {
        "speed": (first["speed"] + last["speed"]) / 2,
        "peak_bytes": max(first["peak_bytes"], last["peak_bytes"]),
    }
    return {
        "contenders": side_by_side.figures(results),
        "fastest_grouped_micro_batch": fastest,
        "grouped_peak_gib_at_2_rows": grouped[2]["peak_bytes"] / GIB,
    }


def t5_job(folder: Path) -> tuple[Job, float]:
    """With the necessary matmul work of a mean row."""
    tokenizer = AutoTokenizer.from_pretrained(jobs.T5)
    asked = sample("squad/train-v1.1-first44.json", BATCH * GROUPED_BATCHES)
    rows = [{"prompt": jobs.squad_prompt(row), "completion": row["answers"]["text"][0]} for row in asked]

    def lengths(rows, column, most):
        return [min(most, len(tokenizer(row[column], verbose=False)["input_ids"])) for row in rows]

    job = grouped_job(folder, jobs.T5, rows, lengths(rows, "prompt", SOURCE_TOKENS))
    kept, width, layers = read_csv(job.train), 512, 6
    pairs = zip(lengths(kept, "prompt", SOURCE_TOKENS), lengths(kept, "completion", TARGET_TOKENS), strict=True)
    work = [
        layers * (12 * width**2 * s + 2 * width * s * s + 16 * width**2 * t + 2 * 8 * width * s * t) + 32128 * width * t
        for s, t in pairs
    ]
    return job, 6 * sum(work) / len(work)


def gpt2_job(folder: Path, lora_rank: int = 0) -> tuple[Job, float]:
    """A frozen weight has no gradient, and so takes 4 operations for each token, not 6."""
    tokenizer = AutoTokenizer.from_pretrained(jobs.GPT2)
    asked = sample("chat/gsm8k-train.jsonl", BATCH * GROUPED_BATCHES)
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in asked]

    def lengths(row):
        return [
            len(tokenizer(row[column])["input_ids"]) + added for column, added in (("prompt", 6), ("completion", 1))
        ]

    job, width = grouped_job(folder, jobs.GPT2, rows, [sum(lengths(row)) for row in rows]), 768
    work = [
        (4 if lora_rank else 6) * (12 * width**2 * (5 * (p + a) + a) + 2 * width**2 * p + 50257 * width * a)
        + 6 * (6 * width * (p + a) ** 2 + 16 * width * lora_rank * (5 * (p + a) + a))
        for p, a in map(lengths, read_csv(job.train))
    ]
    return job, sum(work) / len(work)


def t5(folder: Path) -> dict:
    job, _ = t5_job(folder)
    peers = {"Trainer, padded to 512": {"padded": True}, "Trainer, dynamic padding": {}}
    return compare(job, peers, max_target_length=TARGET_TOKENS)


def gpt2(folder: Path) -> dict:
    job, _ = gpt2_job(folder)
    return compare(job, {"Trainer, dynamic padding": {}}, with_trl=True)


def generation(folder: Path) -> dict:
    prompts = [jobs.squad_prompt(row) for row in sample("squad/dev-v1.1.json", QUESTIONS)]
    tokenizer, model = AutoTokenizer.from_pretrained(jobs.T5), AutoModelForSeq2SeqLM.from_pretrained(jobs.T5)
    run = snugfit.load(jobs.T5, device="cpu")

    def stock(texts, padding):
        answers = []
        for start in range(0, len(texts), 32):
            batch = tokenizer(
                texts[start : start + 32],
                padding=padding,
                truncation=True,
                max_length=SOURCE_TOKENS,
                return_tensors="pt",
            )
            with torch.no_grad():
                answers += tokenizer.batch_decode(
                    model.generate(**batch, max_new_tokens=TARGET_TOKENS), skip_special_tokens=True
                )
        return [answer.strip() for answer in answers]

    prompts.sort(key=len)
    ways = {
        "`generate`, batch 32, padded to 512": lambda texts: stock(texts, "max_length"),
        "`generate`, sorted, dynamic padding": lambda texts: stock(texts, "longest"),
        "snugfit": lambda texts: [found["text"] for found in run.predict(texts, max_new_tokens=TARGET_TOKENS)],
    }
    results, answers = {}, []
    for label, way in ways.items():
        way(prompts[:4])
        started = time.perf_counter()
        answers.append(way(prompts))
        results[label] = {"speed": len(prompts) / (time.perf_counter() - started)}
    same = sum(len(set(texts)) == 1 for texts in zip(*answers, strict=True))
    return {"contenders": side_by_side.figures(results), "questions": len(prompts), "same_answers": same}


def table(figures: dict) -> str:
    rows = markdown.under("Training t5-small on SQuAD", side_by_side.rows(figures["t5"]["contenders"], decimals=2))
    rows += markdown.under("SFT of distilgpt2 on GSM8K", side_by_side.rows(figures["gpt2"]["contenders"], decimals=2))
    questions, same = figures["generation"]["questions"], figures["generation"]["same_answers"]
    contenders = dict(figures["generation"]["contenders"])
    agreement = f"the same {same} answers" if same == questions else f"the same answer to {same}"
    contenders[f"snugfit, with {agreement}"] = contenders.pop("snugfit")
    title = f"Generating {questions} SQuAD answers with t5-small"
    rows += markdown.under(title, side_by_side.rows(contenders, decimals=1))
    return markdown.table(side_by_side.HEADER, rows)


def grouping(figures: dict) -> str:
    for_t5, for_gpt2 = figures["t5"], figures["gpt2"]
    return markdown.paragraph(
        '"Grouped by length" is the fastest of micro-batches of 8, 4 and 2 rows with gradient accumulation: '
        f"{for_t5['fastest_grouped_micro_batch']} for t5-small and {for_gpt2['fastest_grouped_micro_batch']} for "
        f"distilgpt2. With micro-batches of 2, Trainer's peak falls to {for_t5['grouped_peak_gib_at_2_rows']:.2f} GiB "
        f"for t5-small and {for_gpt2['grouped_peak_gib_at_2_rows']:.2f} GiB for distilgpt2."
    )


PARTS = {"t5": t5, "gpt2": gpt2, "generation": generation}
BLOCKS = {"table": table, "grouping": grouping}
