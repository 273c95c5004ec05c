"""A model on images or audio, such that no row's result depends on its neighbours."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from snugfit.batching import Rows
from snugfit.data.store import Array
from snugfit.models.source import Model
from snugfit.runtime.device import upload
from snugfit.speedups.compiled import Compiled
from snugfit.speedups.dropout import Masks
from snugfit.speedups.families.media import MediaFamily
from snugfit.speedups.gradients import OwnProducts
from snugfit.speedups.image_features import ImageFeatures
from snugfit.speedups.networks import Packed, Padded
from snugfit.speedups.packing import Pack
from snugfit.utils.rng import RngKey

GROUPING, IN_PLACE, CACHED_FEATURES = "length grouping", "in-place gradients", "cached features"
"""Among a run's speed-ups."""
# In samples: the padding that costs as much as a pass of its own, on a CPU and on an accelerator.
_A_PASS_ON_A_CPU, _A_PASS = 20 * 320, 4000 * 320
_WAVEFORM = "input_values"


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]


def key_drop_paths(model: nn.Module) -> None:
    """Stochastic depth becomes dropout of whole rows, whose masks are keyed."""

    def forward(part: Any, values: Tensor) -> Tensor:
        kept = functional.dropout(values.new_ones(len(values), 1), part.drop_prob, part.training)
        return values * kept.view(-1, *[1] * (values.dim() - 1))

    for part in model.modules():
        if type(part).__name__.endswith("DropPath") and getattr(part, "drop_prob", None):
            vars(part)["forward"] = partial(forward, part)


def keep_states_contiguous(model: nn.Module) -> None:
    """An encoder's convolutions leave its states transposed. Residual sums keep that, so each norm would copy them."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    def contiguous(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        are_states = given and isinstance(given[0], Tensor) and given[0].dim() == 3
        return (given[0].contiguous(), *given[1:]) if are_states else given

    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.register_forward_pre_hook(contiguous)


@dataclass(frozen=True)
class MediaNetwork:
    """Rows of one shape share a pass. If it `pads`, so do waveforms of about one length, and if it is `packed`, all.

    `in_place` adds weight gradients straight into `.grad`. `options` go to the model.
    """

    model: Model
    device: torch.device
    pads: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)
    packed: Packed | None = None
    in_place: bool = False
    channels_last: bool = False
    image_features: ImageFeatures | None = None

    @property
    def stock(self) -> Padded:
        is_plain = self.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        return Padded(self.model, self.device, mode=OwnProducts if self.in_place and is_plain else nullcontext)

    @property
    def speedups(self) -> list[str]:
        groups = self.pads and self.model.main_input_name == _WAVEFORM
        return ["packing"] if self.packed else [GROUPING] * groups + [IN_PLACE] * self.in_place

    def __call__(
        self, rows: Sequence[Mapping[str, Array]], rng_key: RngKey | None = None, recompute: bool = False
    ) -> list[Tensor]:
        """Each row's logits, or a headless model's states. Those of a waveform's frames may have padding."""
        for norm in batch_norms(self.model):
            norm.eval()
        found: dict[int, Tensor] = {}
        for group in self._groups(rows):
            key = rng_key and replace(rng_key, slots=rng_key.slots[group])
            outputs = self._run([rows[place] for place in group], key, recompute)
            found.update(zip(group.tolist(), outputs, strict=True))
        return [found[place] for place in range(len(rows))]

    def _run(self, rows: Sequence[Mapping[str, Array]], rng_key: RngKey | None, recompute: bool) -> list[Tensor]:
        if not (packed := self.packed):
            with self._batched(rows) as inputs:
                return [*self.stock.run({**inputs, **self.options}, rng_key, recompute)]
        assert isinstance(packed.family, MediaFamily)
        products = packed.kernels.products if isinstance(packed, Compiled) else None
        given = [upload(row[self.model.main_input_name], self.device) for row in rows]
        masks = Masks(rng_key, self.device) if rng_key else None
        pack = Pack(features := packed.family.features(given, masks, products, self.options), masks)
        if hasattr(self.model, "lm_head"):
            return [*packed.marks_of(pack, recompute).split(features.counts)]
        return [*packed.logits_of(pack, recompute)]

    def _groups(self, rows: Sequence[Mapping[str, Array]]) -> list[Rows]:
        if self.packed and _WAVEFORM in rows[0]:
            return [np.arange(len(rows))]
        if self.pads and _WAVEFORM in rows[0] and not getattr(self.model.config, "add_adapter", False):
            return _by_length(np.array([len(row[_WAVEFORM]) for row in rows]), self.device.type == "cpu")
        alike: dict[object, list[int]] = {}
        for place, row in enumerate(rows):
            alike.setdefault(tuple(array.shape for array in row.values()), []).append(place)
        return [np.array(places) for places in alike.values()]

    @contextmanager
    def _batched(self, rows: Sequence[Mapping[str, Array]]) -> Iterator[dict[str, Tensor]]:
        """wav2vec2's first convolution normalises over time, padding included, so each clip passes those alone."""
        if _WAVEFORM not in rows[0]:
            inputs = {name: upload(np.stack([row[name] for row in rows]), self.device) for name in rows[0]}
            if self.channels_last:
                inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
            yield inputs
            return
        clips, convolutions = (
            [upload(row[_WAVEFORM], self.device) for row in rows],
            self.model.base_model.feature_extractor,
        )
        with torch.no_grad():
            frames = pad_sequence([convolutions(clip[None])[0].T for clip in clips], batch_first=True)
        inputs = {_WAVEFORM: pad_sequence(clips, batch_first=True)}
        if len({*map(len, clips)}) > 1:
            inputs["attention_mask"] = pad_sequence([torch.ones_like(clip).long() for clip in clips], batch_first=True)
        vars(convolutions)["forward"] = lambda _: frames.mT
        try:
            yield inputs
        finally:
            del convolutions.forward


def _by_length(lengths: Rows, is_cpu: bool) -> list[Rows]:
    """The cut with the least cost in padding and passes."""
    order, a_pass = np.argsort(-lengths, kind="stable"), _A_PASS_ON_A_CPU if is_cpu else _A_PASS
    costs, starts = np.zeros(len(order) + 1), [0]
    for end in range(1, len(order) + 1):
        options = costs[:end] + a_pass + lengths[order[:end]] * np.arange(end, 0, -1)
        costs[end] = options.min()
        starts.append(int(options.argmin()))
    groups, end = [], len(order)
    while end:
        groups.append(order[starts[end] : end])
        end = starts[end]
    return groups
