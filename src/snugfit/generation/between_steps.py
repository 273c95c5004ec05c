"""Generating with a decoder that is in training, in the memory that its activations leave free between two steps."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from snugfit.batching import Cost, Rows, cut
from snugfit.data.store.tokens import Tokens
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.generation import search
from snugfit.generation.continuous import Scheduler
from snugfit.generation.search import Request
from snugfit.generation.steps import DecoderSteps
from snugfit.planning.memory import ModelMemory
from snugfit.speedups.vocabulary import Vocabulary


def generate(
    step_runner: StepRunner, vocabulary: Vocabulary, memory: ModelMemory, requests: Sequence[Request], group: int = 1
) -> list[list[int]]:
    """Each request's tokens, in every process. Each `group` of so many has one prompt, and stays in one process."""
    groups = [requests[start : start + group] for start in range(0, len(requests), group)]
    lengths = np.array([[sum(request.longest for request in own)] for own in groups])

    def work(rows: Rows, microbatch: MicrobatchConfig, results: dict[int, list[list[int]]]) -> None:
        waiting = [request for row in rows for request in groups[row] if not request.is_finished]
        cost = memory.generation_cost(microbatch)
        with step_runner.inferring():
            if memory.family:
                scheduler = Scheduler(vocabulary, memory, deque(waiting), id, records=not step_runner.shard)
                scheduler.run(cost, step_runner.watched)
            else:
                _in_padded_batches(vocabulary, memory, waiting, cost)
        results.update({int(row): [request.written for request in groups[row]] for row in rows})

    return [written for own in step_runner.fill_in(lengths, Cost(), work) for written in own]


def _in_padded_batches(vocabulary: Vocabulary, memory: ModelMemory, requests: list[Request], limit: int) -> None:
    lengths = np.array([len(request.context) for request in requests], np.int64)
    costs = memory.writing(lengths, max((request.most for request in requests), default=0), 1)
    for part in cut(costs[:, None], Cost(padded=1), limit):
        some = [requests[place] for place in part]
        prompts = Tokens.of([request.context for request in some])
        search.one_by_one(DecoderSteps(vocabulary.model, prompts, memory.device.torch), some)
