"""Train to the end of the first step, and print the seconds that took: python -m benchmarks.first_step FILE TASK"""

import os
import sys
import time
from importlib import import_module

import snugfit
from benchmarks import jobs


def main() -> None:
    path, task = sys.argv[1:]
    train = snugfit.train
    import_module("snugfit.training.pipeline")  # This imports torch, which is no part of preparing.
    started = time.monotonic()

    def report(step: snugfit.Step) -> None:
        print(time.monotonic() - started, flush=True)
        os._exit(0)

    # A generative model is scored before its first step, which is no part of preparing either.
    settings = {"model": jobs.T5, "eval_size": 0} if task == "seq2seq" else {"model": jobs.MINILM}
    train(path, task=task, out=f"{path}.run", overwrite=True, callbacks=[report], **settings)


if __name__ == "__main__":
    main()
