"""The memory of a run, worked out from a model's shape. `benchmarks.memory` compares it with what runs take."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from snugfit.batching import Cost
from snugfit.engine.ladder import Rung
from snugfit.engine.tensor_store import SHARD_BYTES
from snugfit.models.shape import Shape
from snugfit.optim.optimizers import KINDS
from snugfit.runtime.device import Device
from snugfit.speedups.families import Family

MIB = 2**20
# What the first passes bring in: on a CPU, library code and matrix buffers; on an accelerator, its workspaces.
WARM_UP = 70 * MIB
# Allocators cannot pack tensors of ever-changing sizes without holes.
SLACK = 1.3


@dataclass(frozen=True)
class Footprint:
    """Bytes. `other` is the process as it started, and short-lived copies. `ends` is the peak of loading and saving.

    `burst` is the part of the activations that can be allocated in one go, as in a layer's attention.
    """

    weights: float
    gradients: float
    optimizer: float
    activations: float
    other: float
    ends: float = 0
    burst: float = 0

    @property
    def working(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.other

    @property
    def peak(self) -> int:
        return int(max(self.working, self.ends))


def training_footprint(
    trained: float, largest: float, optimizer: str, offload: bool, activations: float, other: float
) -> Footprint:
    """`trained` and `largest` are the bytes of all the trained weights, and of the largest one."""
    kind = KINDS[optimizer]
    state = kind.state * (largest if offload else trained)
    return Footprint(trained, trained, state, activations * SLACK, other + kind.scratch * largest)


@dataclass(frozen=True)
class ModelMemory:
    """`base` is what the process held before loading. `table` counts the embedding weights that are trained."""

    shape: Shape
    family: Family | None
    table: int
    device: Device
    precision: str
    base: int
    stored_in_fp32: bool
    # For a padded model: how much more a layer was measured to keep than a BERT layer of its shape.
    correction: float = 1.0

    @property
    def _width(self) -> int:
        """Bytes for one number of a layer's own. Norms and softmax stay in fp32 under half precision."""
        return 4 if self.precision == "fp32" else 2

    @property
    def _layer(self) -> float:
        """Bytes that one layer keeps for one token."""
        inner = (self.family or Family).inner_copies * self.shape.inner
        casts = 0 if self.precision == "fp32" else 4
        return self.correction * (self._width * ((6 + casts) * self.shape.width + inner) + 8 * self.shape.width)

    @property
    def cost(self) -> Cost:
        pair = 4 * self.shape.heads * (self.family or Family).pair_copies * self.correction
        padded = 3 * self._width * self.shape.width / self._layer if self.family else 1.0
        return Cost(padded, pair / self._layer)

    def kept(self, cost: float) -> float:
        """Bytes that a forward pass keeps for the backward one."""
        trimmed = self.family is not None and self.family.reads_first_token
        return cost * self._layer * (self.shape.layers - (0.7 if trimmed else 0))

    def training(self, optimizer: str, rung: Rung, longest: float) -> Footprint:
        shape, cost = self.shape, max(rung.tokens, longest)
        body = 4 * (shape.weights - shape.table)
        trained, largest = body + 4 * self.table, 4 * max(shape.largest, self.table)
        if rung.recompute:
            activations = cost * (2.4 * self._layer + 4 * shape.width * shape.layers)
        else:
            activations = self.kept(cost) + 0.6 * cost * self._layer
        in_place = self.device.is_cpu and self.family and self.precision == "fp32"
        copies = (0 if in_place else largest) + (0 if self.precision == "fp32" else body / 2)
        other = self.base + WARM_UP + copies
        # The start-up check runs the stock model, and a checkpoint on its way in or out holds a shard.
        ends = other + 2 * trained + 2 * largest + SHARD_BYTES
        if self.device.is_cpu:
            loading = self.base + self._loading + body + 4 * self.table * (1 if self.table < shape.table else 2)
            ends = max(ends, loading + WARM_UP / 2, self.inference(longest).peak + 4 * self.table)
        footprint = training_footprint(trained, largest, optimizer, rung.offload, activations, other)
        return replace(footprint, ends=ends, burst=cost * self._layer)

    def inference(self, cost: float) -> Footprint:
        """On an accelerator, an embedding that is not trained stays on the host."""
        shape = self.shape
        weights = 4 * (shape.weights if self.device.is_cpu else shape.weights - shape.table + self.table)
        other = self.base + WARM_UP + (0 if self.precision == "fp32" else 2 * (shape.weights - shape.table))
        ends = self.base + self._loading if self.device.is_cpu else 0
        return Footprint(weights, 0, 0, SLACK * cost * self._layer, other, ends, cost * self._layer)

    @property
    def _loading(self) -> float:
        """The mapped file, and the fp32 copy if it holds half precision."""
        return self.shape.weights * (4 if self.stored_in_fp32 else 6)


def measure_kept(module: nn.Module, forward: Callable[[], object]) -> int:
    """The bytes that a forward pass keeps for the backward one, but for the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in module.parameters()}
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: torch.empty(0)):
        forward()
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
