"""CUDA graphs: kernel launches that are recorded once, and then replayed with one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Kernels load aligned data faster, and Triton compiles again for data that is not.
_ALIGNMENT = 16


class GraphInputs:
    """The tensors that a graph reads. They lie in one buffer, so one copy brings all their new values."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], device: torch.device) -> None:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
        self._starts = dict(zip(arrays, np.cumsum([0, *sizes[:-1]]).tolist(), strict=True))
        self._buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        self.tensors = {
            name: self._buffer[self._starts[name] :][: array.nbytes]
            .view(torch.from_numpy(array).dtype)
            .view(array.shape)
            for name, array in arrays.items()
        }
        self.write(arrays)

    def write(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """The host does not wait for the copy."""
        joined = np.zeros(len(self._buffer), np.uint8)
        for name, array in arrays.items():
            joined[self._starts[name] :][: array.nbytes] = array.reshape(-1).view(np.uint8)
        self._buffer.copy_(torch.from_numpy(joined).pin_memory(), non_blocking=True)


@cache
def _stream(device: torch.device) -> Any:
    """CUDA cannot record the default stream. cuBLAS keeps a workspace for each stream, so there is only one other."""
    return torch.cuda.Stream(device)


@contextmanager
def recording_stream(device: torch.device) -> Iterator[None]:
    """Work has to run once in here before it is recorded: libraries set themselves up on first use."""
    own, usual = _stream(device), torch.cuda.current_stream(device)
    own.wait_stream(usual)
    try:
        with torch.cuda.stream(own):
            yield
    finally:
        usual.wait_stream(own)


def record(work: Callable[[], object], device: torch.device, pool: Any = None) -> Callable[[], None]:
    """Return what replays the work. Recording runs none of it.

    Graphs of one `pool` share their working memory, so they may leave nothing in it. It is freed with the last of them.
    """
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    with recording_stream(device):
        # Other threads, such as NCCL's watchdog, go on calling CUDA.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):
                _end(graph, device, pool)
            raise
        _end(graph, device, pool)
    return graph.replay


def _end(graph: Any, device: torch.device, pool: Any) -> None:
    """If CUDA refuses the recording, torch's allocator and random generator still take it to be under way."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        # Only a recording that ends well resets the generator.
        other = torch.cuda.CUDAGraph()
        other.capture_begin(torch.cuda.graph_pool_handle(), capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        other.capture_end()
        raise
