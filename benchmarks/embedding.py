"""Embedding models beside sentence-transformers: scores on SciFact, training speed and memory, and encoding speed.

Targets: the published nDCG@10 of 0.645 within 0.005; 0.68 after training, and level with the peer; 1.5 times its speed
on MRPC and 1.2 times on SciFact, in less memory; a batch of 1,024 in 2 GiB; and encoding that is never slower.
"""

import csv
import json
from functools import partial
from pathlib import Path

from benchmarks import data, jobs, markdown
from benchmarks.harness import GIB, run_python, run_snugfit

SEEDS = (42, 1, 2)
# Each job's rows, batch size and steps. The first step is not timed.
SPEED_JOBS = {
    "mrpc-32": ("mrpc", 32, 20),
    "mrpc-256": ("mrpc", 256, 4),
    "scifact-32": ("scifact", 32, 6),
    "scifact-256": ("scifact", 256, 3),
}
TITLES = {"mrpc": "MRPC's matching pairs", "scifact": "SciFact"}
ENCODED = {"mrpc": 2000, "scifact": 300}


def scifact() -> Path:
    return data.path("scifact/corpus.jsonl").parent


def scifact_queries() -> list[list[dict]]:
    """For each training query, in the order of snugfit's rows, its pairs."""

    def texts(name: str) -> dict[str, str]:
        rows = map(json.loads, (scifact() / f"{name}.jsonl").read_text(encoding="utf-8").splitlines())
        return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}

    queries, corpus, grouped = texts("queries"), texts("corpus"), {}
    for query, document, _ in map(str.split, (scifact() / "qrels/train.tsv").read_text().splitlines()[1:]):
        grouped.setdefault(query, []).append({"anchor": queries[query], "positive": corpus[document]})
    return list(grouped.values())


def pairs_of(name: str) -> list[dict]:
    if name == "scifact":
        return [pair for pairs in scifact_queries() for pair in pairs]
    with data.path("mrpc/train.tsv").open(newline="", encoding="utf-8-sig") as file:
        rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [{"anchor": row[3], "positive": row[4]} for row in rows if row[0] == "1"]


def _contender(function: str, folder: Path, pairs: list[dict], **options) -> dict:
    (folder / "pairs.json").write_text(json.dumps(pairs))
    outcome = run_python("-m", "benchmarks.embedding_jobs", function, folder, json.dumps(options))
    return json.loads(outcome.stdout.splitlines()[-1]) | {"peak_bytes": outcome.peak_bytes}


def _evaluated(model: object) -> dict:
    return json.loads(run_snugfit("evaluate", model, scifact(), "--json").stdout)


def published(folder: Path) -> dict:
    return _evaluated(jobs.MINILM)


def trained(seed: int, folder: Path) -> dict:
    outcome = run_snugfit("train", scifact(), "--model", jobs.MINILM, "--seed", seed, "--out", folder / "run", "--json")
    print(outcome.stderr)
    return json.loads(outcome.stdout)["test"] | {"minutes": outcome.seconds / 60, "peak_bytes": outcome.peak_bytes}


def _same_job(seed: int) -> tuple[list[dict], dict]:
    """The pairs that snugfit trains on, and the hyperparameters that it chooses."""
    from snugfit.config.given import UserSettings
    from snugfit.runtime.device import Device
    from snugfit.training.run_spec import set_up
    from snugfit.training.splits import read_splits
    from snugfit.training.start import RunStart

    start = RunStart.fresh(UserSettings.of({"model": jobs.MINILM, "seed": seed}))
    splits, queries = read_splits(scifact(), None, None, start), scifact_queries()
    recipe, pairs = set_up(start, splits, Device("cpu")).recipe, [p for row in splits.train_rows for p in queries[row]]
    return pairs, {"batch_size": recipe.batch_size, "epochs": recipe.epochs, "lr": recipe.lr, "seed": seed}


def last_weights(seed: int, folder: Path) -> dict:
    """With no validation to choose an earlier step's, as in the peer's run."""
    import snugfit

    pairs, options = _same_job(seed)
    return _evaluated(snugfit.train(pairs, model=jobs.MINILM, eval_size=0, out=folder / "run", **options).path)


def peer_trained(seed: int, folder: Path) -> dict:
    pairs, options = _same_job(seed)
    _contender("peer_training", folder, pairs, saves=True, **options)
    return _evaluated(folder / "peer") | options


def speed(job: str, folder: Path) -> dict:
    name, batch_size, steps = SPEED_JOBS[job]
    options = {"folder": folder, "pairs": pairs_of(name), "batch_size": batch_size, "steps": steps}
    return {"ours": _contender("ours_training", **options), "peer": _contender("peer_training", **options)}


def large_batch(folder: Path) -> dict:
    return _contender("ours_training", folder, pairs_of("mrpc"), batch_size=1024, steps=2, memory="2GiB")


def encoding(folder: Path) -> dict:
    return {
        name: {side: _contender(f"{side}_encoding", folder, pairs_of(name)[:count]) for side in ("ours", "peer")}
        for name, count in ENCODED.items()
    }


def scores_table(figures: dict) -> str:
    names = ("ndcg@10", "mrr@10", "recall@100")
    slices = [f"slice/documents={name}/ndcg@10" for name in ("seen", "unseen")]
    first = figures[f"scifact-{SEEDS[0]}"]
    rows = [["BM25", *(first[f"{name}_baseline"] for name in (*names, *slices))]]
    rows.append(["Untuned", *(figures["published"][name] for name in names), *(first[f"{n}_before"] for n in slices)])
    for title, suffix in (("snugfit", ""), ("snugfit, last weights", "-last"), ("sentence-transformers", "-peer")):
        found = {seed: figures[part] for seed in SEEDS if (part := f"scifact-{seed}{suffix}") in figures}
        rows += [[f"{title}, seed {seed}", *map(own.get, (*names, *slices))] for seed, own in found.items()]
    cells = [[title, *("" if score is None else f"{score:.3f}" for score in scores)] for title, *scores in rows]
    return markdown.table(["", "nDCG@10", "MRR@10", "Recall@100", "nDCG@10, seen", "nDCG@10, unseen"], cells)


def speed_table(figures: dict) -> str:
    rows = []
    for job, (name, batch_size, _) in SPEED_JOBS.items():
        ours, peer = figures[job]["ours"], figures[job]["peer"]
        speeds = [f"{ours['speed']:.1f}", f"{peer['speed']:.1f}", f"{ours['speed'] / peer['speed']:.2f}"]
        rows.append(
            [TITLES[name], str(batch_size), *speeds, *(f"{one['peak_bytes'] / GIB:.2f}" for one in (ours, peer))]
        )
    header = ["Data", "Batch", "snugfit, pairs/s", "Peer, pairs/s", "Ratio", "snugfit, GiB", "Peer, GiB"]
    large = figures["batch-1024"]
    ratios = {name: own["ours"]["speed"] / own["peer"]["speed"] for name, own in figures["encoding"].items()}
    return f"{markdown.table(header, rows)}\n\n" + markdown.paragraph(
        f"With `--memory 2GiB`, a batch of 1,024 MRPC pairs peaks at {large['peak_bytes'] / GIB:.2f} GiB and trains "
        f"{large['speed']:.1f} pairs a second. `Run.embed` is {ratios['mrpc']:.2f} times as fast as `encode` on MRPC's "
        f"sentences, and {ratios['scifact']:.2f} times on SciFact's abstracts."
    )


PARTS = {"published": published}
PARTS |= {f"scifact-{seed}": partial(trained, seed) for seed in SEEDS}
PARTS |= {f"scifact-{seed}-peer": partial(peer_trained, seed) for seed in SEEDS}
PARTS |= {f"scifact-{seed}-last": partial(last_weights, seed) for seed in SEEDS}
PARTS |= {job: partial(speed, job) for job in SPEED_JOBS} | {"batch-1024": large_batch, "encoding": encoding}
BLOCKS = {"scores": scores_table, "speed": speed_table}
