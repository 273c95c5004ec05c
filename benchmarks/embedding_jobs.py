"""Each contender's side of the embedding benchmark: python -m benchmarks.embedding_jobs FUNCTION FOLDER OPTIONS

The folder holds pairs.json. Each function imports only its own library, and gives rows a second.
"""

import json
import sys
import time
from pathlib import Path

from benchmarks.jobs import MINILM

# Above this batch the peer takes its cached loss, in mini-batches of the default size.
PLAIN_UP_TO = 32


def _speed(ticks: list[float], batch_size: int) -> dict:
    return {"speed": batch_size * (len(ticks) - 1) / (ticks[-1] - ticks[0])}


def ours_training(folder: Path, pairs: list[dict], batch_size: int, steps: int, memory: str | None = None) -> dict:
    import snugfit

    ticks = []
    settings = {"model": MINILM, "batch_size": batch_size, "max_steps": steps, "eval_size": 0, "memory": memory}
    snugfit.train(pairs, out=folder / "run", callbacks=[lambda _: ticks.append(time.perf_counter())], **settings)
    return _speed(ticks, batch_size)


def peer_training(
    folder: Path, pairs: list[dict], batch_size: int, steps: int = -1, epochs: float = 1, lr: float = 5e-5,
    seed: int = 42, saves: bool = False,
) -> dict:  # fmt: skip
    """For a score it keeps duplicates out of a batch, as its guide advises. That can shorten a batch."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses
    from transformers import TrainerCallback

    ticks = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ticks.append(time.perf_counter())

    model = st.SentenceTransformer(MINILM, device="cpu")
    is_plain = batch_size <= PLAIN_UP_TO
    loss = (losses.MultipleNegativesRankingLoss if is_plain else losses.CachedMultipleNegativesRankingLoss)(model)
    arguments = st.SentenceTransformerTrainingArguments(
        str(folder / "peer-run"),
        per_device_train_batch_size=batch_size,
        max_steps=steps,
        num_train_epochs=epochs,
        learning_rate=lr,
        warmup_steps=0.1,
        weight_decay=0.01,
        seed=seed,
        batch_sampler="no_duplicates" if saves else "batch_sampler",
        save_strategy="no",
        report_to="none",
    )
    st.SentenceTransformerTrainer(model, arguments, Dataset.from_list(pairs), loss=loss, callbacks=[Clock()]).train()
    if saves:
        model.save(str(folder / "peer"), create_model_card=False)
    return _speed(ticks, batch_size)


def _timed(encode, pairs: list[dict]) -> dict:
    texts = list(dict.fromkeys(pair["positive"] for pair in pairs))
    encode(texts[:8])
    started = time.perf_counter()
    encode(texts)
    return {"speed": len(texts) / (time.perf_counter() - started)}


def ours_encoding(folder: Path, pairs: list[dict]) -> dict:
    import snugfit

    return _timed(snugfit.load(MINILM, device="cpu").embed, pairs)


def peer_encoding(folder: Path, pairs: list[dict]) -> dict:
    """At the faster of its default batch size and a small one."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    found = [_timed(lambda texts, size=size: model.encode(texts, batch_size=size), pairs) for size in (32, 8)]
    return max(found, key=lambda one: one["speed"])


if __name__ == "__main__":
    function, folder, options = globals()[sys.argv[1]], Path(sys.argv[2]), json.loads(sys.argv[3])
    print(json.dumps(function(folder, json.loads((folder / "pairs.json").read_text()), **options)))
