"""The CPU's peak rate on a large matrix product, measured between a job's steps so that both meet the same machine."""

import statistics
import time
from functools import partial

import torch
from torch.nn import functional

from snugfit.kernels.cpu import cpu_kernels

SIZE, PRODUCTS = 1024, 5


class Probe:
    """Each time it takes the fastest of torch's default library, oneDNN and snugfit's own kernel, in this precision."""

    def __init__(self, precision: str) -> None:
        matrix = torch.rand(SIZE, SIZE)
        cast = matrix.bfloat16() if precision == "bf16" else matrix
        forms = [cast, *[cast.to_mkldnn()] * torch.backends.mkldnn.is_available()]
        ways = [partial(functional.linear, form, form) for form in forms]
        if kernels := cpu_kernels(SIZE, precision):
            ways.append(partial(kernels.products.multiply, matrix, matrix, torch.empty_like(matrix)))
        self._ways = ways
        self._last = max(map(self._rate, ways))
        self._capacity = self.seconds = 0.0

    @staticmethod
    def _rate(way) -> float:
        """Operations a second, in the median product."""
        times = []
        with torch.backends.mkldnn.flags(enabled=True):
            for _ in range(PRODUCTS):
                started = time.perf_counter()
                way()
                times.append(time.perf_counter() - started)
        return 2 * SIZE**3 / statistics.median(times)

    def count(self, seconds: float) -> None:
        """The job has worked for so long since the last measurement. That stretch gets the higher of the two."""
        before, self._last = self._last, max(map(self._rate, self._ways))
        self._capacity += seconds * max(before, self._last)
        self.seconds += seconds

    @property
    def rate(self) -> float:
        return self._capacity / self.seconds
