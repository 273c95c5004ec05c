"""Ways to run the same step in less and less memory, and the retry that walks them."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from snugfit.batching import ForwardOptions
from snugfit.errors import TrainingError
from snugfit.runtime.device import Device, is_out_of_memory

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_FIRST_CLIMB = 20
# At the bottom, only another program can free an accelerator's memory. These are the seconds to wait for it.
_PAUSES = (0, 1, 4, 15, 40)


@dataclass(frozen=True)
class MicrobatchConfig:
    """`tokens` limits a micro-batch in training, and `forward_tokens` one that needs no backward pass."""

    tokens: int
    forward_tokens: int
    recompute: bool = False
    offload: bool = False
    graphs: bool = False

    @property
    def chunk(self) -> int:
        """The targets whose logits are held at once. It shrinks with the micro-batch, but goes under one row."""
        return min(max(self.tokens // 4, 16), 4096)

    def options(self, factor: float) -> ForwardOptions:
        return ForwardOptions(self.recompute, self.chunk, factor, self.tokens)

    def __str__(self) -> str:
        extras = [", gradient checkpointing"] * self.recompute + [", optimizer state offloaded"] * self.offload
        return f"micro-batches of {self.tokens:,} tokens" + "".join(extras) + ", CUDA graphs" * self.graphs


class OomFallback:
    """Starts on the first configuration, steps down when memory runs out, and climbs back after enough clean work."""

    def __init__(self, microbatches: Sequence[MicrobatchConfig], device: Device) -> None:
        self.microbatches = microbatches
        self.device = device
        self.level = 0
        self.retries = 0
        self._clean = 0
        self._climb_after = _FIRST_CLIMB
        self._just_climbed = False

    @property
    def microbatch(self) -> MicrobatchConfig:
        return self.microbatches[self.level]

    def attempt(self, work: Callable[[MicrobatchConfig], Result]) -> Result:
        """`work` must start by discarding whatever a failed try of it has left."""
        pauses = iter(_PAUSES)
        while True:
            try:
                result = work(self.microbatch)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only out here is the traceback gone, and with it the failed pass's tensors.
            self.device.release()
            self._descend(next(pauses, None) if self.level == len(self.microbatches) - 1 else 0)
        self._climb()
        return result

    def _descend(self, pause: float | None) -> None:
        if pause is None:
            raise TrainingError(
                f"Out of memory even with {self.microbatch}, which is the smallest setting. Close other programs that "
                "use the memory, or raise --memory."
            )
        if self._just_climbed:
            self._climb_after *= 2
        self.level = min(self.level + 1, len(self.microbatches) - 1)
        self.retries += 1
        self._clean, self._just_climbed = 0, False
        log.info(f"Out of memory; trying the same rows again with {self.microbatch}.")
        time.sleep(0 if self.device.is_cpu else pause)

    def _climb(self) -> None:
        """Once a climb has held, the memory is probably back, so the next one follows at once."""
        self._clean += 1
        self._just_climbed = self.level > 0 and (self._just_climbed or self._clean >= self._climb_after)
        if self._just_climbed:
            self.level -= 1
            if self.level == 0:
                log.info(f"Memory may be free again; going back to {self.microbatch}.")
