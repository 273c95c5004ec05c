"""The memory of a run, worked out from a model's shape. `benchmarks.memory` compares it with what runs take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from snugfit.batching import Cost, Rows, Shapes
from snugfit.batching.token_buckets import ROOM
from snugfit.config import Recipe
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.models.shape import Shape
from snugfit.runtime.device import Device
from snugfit.speedups.copies import Copies
from snugfit.utils.deferred import torch

if TYPE_CHECKING:
    from torch import Tensor, nn

    from snugfit.kernels import Kernels
    from snugfit.speedups.families import Family
    from snugfit.speedups.media import MediaNetwork
    from snugfit.speedups.networks import Network
    from snugfit.speedups.tuning import Target


MIB = 2**20
CHANNELS_LAST = "channels last"
"""Among a run's speed-ups."""
# With more layers than this, as in t5-base or gpt2, larger micro-batches only take more memory.
_SHALLOW = 6
# What the first passes bring in: on a CPU, library code and matrix buffers; on an accelerator, its workspaces.
WARM_UP = 70 * MIB
# Allocators cannot pack tensors of ever-changing sizes without holes.
SLACK = 1.3
_MOST_GENERATING = 256


@dataclass(frozen=True)
class MemoryFootprint:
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
    trained: float, largest: float, optimizer: str, offload: bool, activations: float, other: float, device: Device
) -> MemoryFootprint:
    """`trained` and `largest` are the bytes of all the trained weights, and of the largest one."""
    from snugfit.optim.optimizers import KINDS

    kind = KINDS[optimizer]
    state = kind.state * (largest if offload else trained)
    return MemoryFootprint(
        trained,
        trained,
        state,
        activations * SLACK,
        other + (kind.scratch + kind.scratch_on_cpu * device.is_cpu) * largest,
    )


@dataclass(frozen=True)
class ModelMemory:
    """`base` is what the process held before loading. `table` counts the embedding weights that are on the device.

    `stored_as` is the type in the model's file, and `storage` the precision in which its layers' matrices are held.
    """

    shape: Shape
    family: Family | None
    table: int
    device: Device
    precision: str
    base: int
    stored_as: torch.dtype | None
    storage: str = "fp32"
    chunked: bool = True
    # For a padded model: how much more a layer was measured to keep than a BERT layer of its shape.
    correction: float = 1.0
    shapes: Shapes | None = None
    # Those of fused layers. None where the layers are not fused.
    kernels: Kernels | None = None
    # What the final scores hold on the host.
    scoring: int = 0
    # Both are off in a run that began without them.
    packs: bool = True
    shares: bool = True
    # The tokens that all training rows have in common at their start.
    prefix: int = 0
    # What decoding images or audio holds, and what one row's frozen first layers do.
    inputs: int = 0
    speedups: bool = True
    # The speed-ups of a run that is being resumed. It takes up no others, and so keeps its bits.
    began_with: tuple[str, ...] | None = None

    def allows(self, speedup: str) -> bool:
        return self.speedups and (self.began_with is None or speedup in self.began_with)

    @property
    def convolves(self) -> bool:
        """Whether images have their channels last, for oneDNN's convolutions."""
        return self.device.is_cpu and self.shape.in_stages and self.allows(CHANNELS_LAST)

    @property
    def target(self) -> Target:
        from snugfit.speedups.tuning import Target

        return Target(self.device.torch, self.kernels, self.precision, self.packs, self.shares)

    def running(self, network: Network | MediaNetwork | None) -> ModelMemory:
        """With what passed the comparison with the stock model."""
        from snugfit.speedups.fused import Fused
        from snugfit.speedups.media import MediaNetwork
        from snugfit.speedups.networks import Packed

        network = network.packed if isinstance(network, MediaNetwork) else network
        family = self.family if isinstance(network, Packed) else None
        return replace(self, family=family, kernels=network.kernels if isinstance(network, Fused) else None)

    @property
    def _width(self) -> int:
        """Bytes for one number of a layer's own. Norms and softmax stay in fp32 under half precision."""
        return 4 if self.precision == "fp32" else 2

    @property
    def _layer(self) -> float:
        """Bytes that one layer keeps for one token."""
        family, shape = self.family or Copies, self.shape
        copies = family.width_copies + (0 if self.precision == "fp32" else 4)
        return self.correction * (
            self._width * (copies * shape.width + family.inner_copies * shape.inner) + 8 * shape.width
        )

    @property
    def gains_from_size(self) -> bool:
        """Only a generative model does, and only where long rows attend one at a time, with no padding."""
        is_unpadded = self.precision == "fp32" and not self.shapes
        is_apt = self.family and self.family.gains_from_size and len(self.family.layers) <= _SHALLOW
        return bool(is_apt and self.shape.vocabulary and is_unpadded)

    @property
    def saved_by_sharing(self) -> float:
        """The part of a token's memory that a row saves if another computes it. Attention still reads a copy."""
        if not (self.shares and self.family and self.family.shares_prefixes):
            return 0.0
        return 0.9 if self.kernels and self.device.is_cpu else 0.6

    @property
    def cost(self) -> Cost:
        cost, shared = self._cost, self.prefix * self.saved_by_sharing
        return replace(cost, packed=replace(cost, shared=shared)) if shared else cost

    @property
    def _cost(self) -> Cost:
        family, shape = self.family, self.shape
        if family and self.kernels and self.kernels.attends_unpadded(shape.width // shape.heads):
            return Cost(
                0.0,
                4 * shape.heads * family.fused_pair_copies / self._layer,
                self.shapes,
                attends_across=shape.has_source,
            )
        pair = 4 * self.shape.heads * (self.family or Copies).pair_copies * self.correction * shape.keeps_pairs
        padded = 3 * self._width * self.shape.width / self._layer if self.family else 1.0
        return Cost(padded, pair / self._layer, self.shapes, attends_across=shape.has_source)

    @property
    def weights(self) -> float:
        from snugfit.models import quantized

        shape = self.shape
        return 4 * (shape.weights - shape.table + self.table) - (4 - quantized.BYTES[self.storage]) * shape.quantizable

    @property
    def trained(self) -> int:
        return 4 * (self.shape.trained - (self.shape.table - self.table) * self.shape.trains_table)

    def kept(self, cost: float) -> float:
        """Bytes that a forward pass keeps for the backward one."""
        trimmed = self.family is not None and self.family.reads_first_token and self.shape.pools
        share = self.family.kept_by_cpu_kernels if self.family and self.kernels and self.device.is_cpu else 1
        return share * cost * self._layer * (self.shape.layers - self.shape.frozen_layers - (0.7 if trimmed else 0))

    def writing(self, prompts: Rows, most: int, beams: int) -> Rows:
        """The cost of generation for each row: its cache, a few copies of its logits, and a decoder's first pass."""
        shape = self.shape
        # The cache is copied a layer at a time as it grows.
        held = beams * ((prompts + most) * shape.cached * self._width * (1 + 1 / shape.layers) + 12 * shape.vocabulary)
        first = (
            8 * shape.width * prompts / self._layer if shape.has_source else prompts * (1 + self.cost.pair * prompts)
        )
        return np.ceil(held / self._layer + first).astype(np.int64)

    def cache_within(self, cost: int, prompt: int) -> tuple[int, int, int]:
        """For continuous batching in the memory of this cost: the cache's tokens, the rows, and a pass's tokens."""
        logits, room = 12 * self.shape.vocabulary, cost * self._layer
        rows = int(np.clip(room / 8 / logits, 1, _MOST_GENERATING))
        tokens = int(np.clip(cost / 8, 1, 1024 if self.device.is_cpu else 16_384))
        # The cache is a few large blocks, so most of what the plan leaves for holes is free for it.
        left = (1 + SLACK) / 2 * room - max(tokens, prompt) * self._layer - rows * logits
        return int(left / (self.shape.cached * self._width)), rows, tokens

    def generation_cost(self, microbatch: MicrobatchConfig) -> int:
        """What generation may take between two steps, in the memory of this micro-batch's activations."""
        tokens = microbatch.tokens
        return int(tokens * 2.4 if self._recomputes(microbatch) else self.kept(tokens) / self._layer) + 1

    def _recomputes(self, microbatch: MicrobatchConfig) -> bool:
        return microbatch.recompute and (self.shape.checkpoints or bool(self.family and self.family.has_own_layers))

    def cost_within(self, activations: float) -> int:
        return max(1, int(activations / SLACK / self._layer))

    def training(
        self, recipe: Recipe, microbatch: MicrobatchConfig, longest: float, written: float = 0
    ) -> MemoryFootprint:
        """`longest` and `written` are the costs of the largest row in training, and in generation."""
        from snugfit.engine.tensor_store import SHARD_BYTES
        from snugfit.optim.optimizers import state_bytes

        shape, cost, trained = self.shape, max(microbatch.tokens, longest), self.trained
        largest = 4 * max(shape.largest, self.table * shape.trains_table)
        if self._recomputes(microbatch):
            between = 4 + self._width * bool(self.kernels)  # A fused layer takes the stream and its norm.
            activations = cost * (2.4 * self._layer + between * shape.width * shape.layers)
        else:
            activations = self.kept(cost) + 0.6 * cost * self._layer
        logits = self._logits(cost, microbatch.chunk)
        # The graphs keep a pool to themselves, beside what evaluation and any eager pass need.
        pool = ROOM * (SLACK * activations + logits) + largest + WARM_UP if microbatch.graphs else 0
        activations = max(activations + logits / SLACK, written * self._layer)
        if self.device.is_cpu:
            activations = max(activations, cost * self._layer + self.scoring / SLACK)
        in_place = self.device.is_cpu and self.family and self.precision == "fp32"
        other = pool + self.base + self.inputs + WARM_UP + (0 if in_place else largest) + self._casts + self._kernels
        footprint = training_footprint(
            trained, largest, recipe.optimizer, microbatch.offload, activations, other, self.device
        )
        if not microbatch.offload:
            state = state_bytes(recipe.optimizer, trained, shape.matrices, recipe.galore_rank or 0)
            footprint = replace(footprint, optimizer=state)
        # The start-up check runs the stock model, and a checkpoint on its way in or out holds a shard.
        ends = other + self.weights + trained + 2 * largest + SHARD_BYTES
        if self.device.is_cpu:
            copies = 0 if recipe.lora else self.weights + 4 * self.table * (self.table == shape.table)
            # An fp32 copy of a half-precision file is replaced a weight at a time.
            loading = self._loading + (min(copies, 4 * self.table) if self._is_converted else copies)
            ends = max(ends, self.base + loading + WARM_UP / 2, self.inference(longest).peak + largest)
        return replace(footprint, weights=self.weights, ends=ends, burst=max(cost * self._layer, logits))

    def inference(self, cost: float) -> MemoryFootprint:
        """On an accelerator, an embedding that is not trained stays on the host."""
        weights = self.weights + (4 * (self.shape.table - self.table) if self.device.is_cpu else 0)
        ends = self.base + self._loading if self.device.is_cpu else 0
        logits = self._logits(
            cost, MicrobatchConfig(int(cost), 0).chunk if cost < 2048 or not self.device.is_cpu else 512
        )
        activations = SLACK * cost * self._layer + logits
        other = self.base + self.inputs + WARM_UP + self._casts + self._kernels
        return MemoryFootprint(weights, 0, 0, activations, other, ends, activations / SLACK)

    def _logits(self, cost: float, chunk: int) -> float:
        held = min(cost, chunk) * (1 if self.precision == "fp32" else 2) if self.chunked else 4 * cost
        return 4 * self.shape.vocabulary * held

    @property
    def _kernels(self) -> float:
        """oneDNN's or snugfit's own, with the copies that they work on."""
        from snugfit.runtime import matmul

        if self.device.is_cpu and self.kernels:
            return (16 + 3 * torch.get_num_threads()) * MIB
        uses = self.device.is_cpu and self.family and self.precision == "fp32" and matmul.prefers_onednn()
        return 40 * MIB if uses and self.shape.width * self.shape.inner >= matmul.SMALLEST else 0

    @property
    def _casts(self) -> float:
        """Half-precision copies of weights, for a pass in half precision."""
        shape = self.shape
        wide = shape.weights - shape.table * (not shape.vocabulary) - shape.quantizable * (self.storage != "fp32")
        return self.casts(wide)

    def casts(self, weights: int) -> float:
        return 0 if self.precision == "fp32" else 2 * weights

    @property
    def _is_converted(self) -> bool:
        from snugfit.models import quantized

        return self.stored_as not in (None, quantized.DTYPES[self.storage])

    @property
    def _loading(self) -> float:
        """The mapped file, and the copy in another type if it needs one. A file that names no type may need one."""
        from snugfit.models import quantized

        shape, held = self.shape, quantized.DTYPES[self.storage]
        stored = self.stored_as or (torch.float16 if held == torch.float32 else torch.float32)
        widened = 0 if held == torch.float32 else 4 * (shape.weights - shape.quantizable)
        return shape.weights * (stored.itemsize + (stored != held) * held.itemsize) + widened


def measure_kept(module: nn.Module, forward: Callable[[], object]) -> int:
    """The bytes that a forward pass keeps for the backward one, but for the weights."""
    from torch.multiprocessing.reductions import StorageWeakRef

    weights = {weight.untyped_storage().data_ptr() for weight in module.parameters()}
    kept: dict[StorageWeakRef, int] = {}  # Measuring must not itself hold them.

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in weights:
            kept[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: torch.empty(0)):
        forward()
    return sum(kept.values())
