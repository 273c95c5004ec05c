"""How long a run will take: measured on its own first rows, or estimated from its arithmetic."""

import time
from collections.abc import Callable, Iterator
from itertools import count

import torch

from snugfit.batching import BatchSampler, Rows, cut
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.models.shape import Shape
from snugfit.optim.updater import Updater, gradient_norm
from snugfit.runtime import matmul
from snugfit.runtime.device import Device
from snugfit.utils.rng import RngKey

FORWARD_SHARE = 1 / 3
# For an accelerator that is only named: a modest one's arithmetic a second, and its least time for a micro-batch.
_NOMINAL_RATE, _NOMINAL_LAUNCH = 15e12, 0.02


def measure_step(
    step_runner: StepRunner, updater: Updater, sampler: BatchSampler, seconds: float
) -> tuple[float, float]:
    """Run real micro-batches for about this long. Return the time of a token's passes, and of an update.

    This changes no weight, but it does use up the optimizer's state: `Updater.allocate` must follow.
    """
    objective = step_runner.objective

    def micro_batches(microbatch: MicrobatchConfig) -> Iterator[tuple[Rows, Rows]]:
        for step in count():
            rows = sampler.at(step)
            parts = cut(objective.lengths[rows], objective.cost, microbatch.tokens)
            # From the middle, as the first are a step's longest rows.
            yield from ((rows[part], part) for part in parts[len(parts) // 2 :] + parts[: len(parts) // 2])

    def work(microbatch: MicrobatchConfig) -> float:
        step_runner.prepare(updater, microbatch)
        spent = tokens = 0.0
        for number, (rows, slots) in enumerate(micro_batches(microbatch)):
            took = _timed(step_runner.device, lambda: step_runner.backward(rows, RngKey(0, 0, slots), microbatch, 1.0))  # noqa: B023
            if number:  # The first one warms up the libraries.
                spent, tokens = spent + took, tokens + objective.lengths[rows].sum()
            if number and spent >= seconds:
                break
        return spent / tokens

    per_token = step_runner.attempt(work)

    def update() -> None:
        updater.clear_gradients(keep=True)
        gradient_norm(updater.parameters.values())
        updater.update(0.0, 0.5)

    return per_token, _timed(step_runner.device, update)


def estimate_step(
    shape: Shape, device: Device, microbatch: MicrobatchConfig, step_tokens: float
) -> tuple[float, float]:
    """The same figures with no model to run."""
    body = shape.weights - shape.table
    # A token of a seq2seq model passes through one stack; about half of a decoder's have a target.
    passed = body / 2 if shape.has_source else body + shape.vocabulary * shape.width / 2
    rate = 0.75 * matmul_rate(0.3) if device.is_cpu else _NOMINAL_RATE
    per_token = (4 * passed + 2 * min(passed, shape.trained)) * (4 / 3 if microbatch.recompute else 1) / rate
    if not device.is_cpu:
        per_token = max(per_token, _NOMINAL_LAUNCH / min(microbatch.tokens, step_tokens))
    return per_token, min(body, shape.trained) * (5e-9 if microbatch.offload else 1.5e-9 if device.is_cpu else 1e-10)


def matmul_rate(seconds: float, size: int = 1024) -> float:
    """The best arithmetic operations a second of a large fp32 matrix product on the CPU."""
    matrix = torch.rand(size, size)
    deadline, best = time.perf_counter() + seconds, float("inf")
    while time.perf_counter() < deadline:
        best = min(best, _timed(Device("cpu"), lambda: matmul.linear(matrix, matrix)))
    return 2 * size**3 / best


def _timed(device: Device, work: Callable[[], object]) -> float:
    device.synchronize()
    started = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - started
