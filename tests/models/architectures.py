"""Train a tiny model of every architecture that transformers lists for a head, whole and with LoRA.

    python -m tests.models.architectures [MODEL_TYPE ...]

It exits with 1 if any run neither trains nor is refused before its first step.
"""

import gc
import math
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch

import snugfit
from snugfit.models.hub import quietly
from snugfit.models.source import Head
from tests import tiny, tiny_architectures, tiny_language

# Over any tiny model's positions, so that a wrong limit shows.
_LONG = " red" * 20
_PAIRS = [*tiny_language.pairs(6), *({"prompt": f"{n}{_LONG}", "completion": _LONG} for n in range(2))]
_WHOLE = {"batch_size": 64, "max_steps": 1, "warmup": 0, "lr": 1e-2, "weight_decay": 0, "device": "cpu", "quiet": True}


def rows_for(head):
    """The rows, the task, and an input to predict for."""
    texts = [row | {"text": row["text"] + _LONG * (n % 3 == 0)} for n, row in enumerate(tiny.rows(9))]
    return {
        Head.LABELS: (texts, "classification", "red w1"),
        Head.TAGS: (tiny.tagged(8, words=30), "tagging", "red w1"),
        Head.ANSWERS: (tiny.questions(6, words=16), "extractive-qa", [("w2 w3", "w1 red")]),
        Head.CAUSAL: ([{"text": row["text"]} for row in texts], "causal-lm", ["red", "w1 w2"]),
        Head.SEQ2SEQ: (_PAIRS, "seq2seq", ["red", "w1 w2"]),
        Head.MASKED: ([{"text": row["text"]} for row in texts], "masked-lm", "red <mask>"),
    }[head]


def refusal_of(model, head, out, **settings):
    """None if it trains a step, loads in stock transformers and predicts. Any other failure raises."""
    rows, task, example = rows_for(head)
    try:
        run = snugfit.train(rows, eval=rows[-2:], model=model, task=task, out=out, **_WHOLE, **settings)
    except snugfit.UserError as error:
        assert not (out / "run.json").exists(), f"It was refused after it had started: {error}"
        return error
    (step,) = tiny.log_of(out)
    assert math.isfinite(step["loss"]) and 0 < step["grad_norm"] < math.inf, step
    with quietly():
        report = head.loader.from_pretrained(out / "model", output_loading_info=True, use_kernels=False)[1]
    assert not (report["missing_keys"] or report["mismatched_keys"]), report
    assert run.predict(example, **({"max_new_tokens": 3} if head in (Head.CAUSAL, Head.SEQ2SEQ) else {})) is not None
    return None


def _outcomes(head, kind, folder):
    try:
        with quietly():
            model = tiny_architectures.save_model(folder / kind, head, kind)
    except Exception as error:
        yield from (("not built", lora, f"{type(error).__name__}: {error}") for lora in (False, True))
        return
    for lora in (False, True):
        try:
            error = refusal_of(model, head, folder / f"run-{lora}", lora=lora)
            yield ("refused", lora, str(error).replace(model, kind)) if error else ("trained", lora, "")
        except Exception as error:
            places = traceback.extract_tb(error.__traceback__)[-3:]
            yield "FAILED", lora, f"{error!r} in " + ", ".join(f"{Path(at.filename).name}:{at.lineno}" for at in places)


def main(kinds):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts = {(head, lora): Counter() for head in Head for lora in (False, True)}
    for head, listed in tiny_architectures.LISTED.items():
        for kind in (kind for kind in listed if kind in kinds or not kinds):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["SNUGFIT_CACHE"] = folder
                for outcome, lora, said in _outcomes(head, kind, Path(folder)):
                    counts[head, lora][outcome] += 1
                    print(head.name, kind, "lora" if lora else "whole", outcome, *said.split(), flush=True)
            gc.collect()
            gc.freeze()  # Spares each run's collections the libraries' objects.
    for (head, lora), count in counts.items():
        print(f"{head.value}{', LoRA' * lora}: " + ", ".join(f"{n} {name}" for name, n in sorted(count.items())))
    return int(any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
