"""A model's logits for the next token of many rows, from its own cache of keys and values."""

import inspect
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from snugfit.data.store.tokens import Tokens
from snugfit.models.source import Model


class Steps(Protocol):
    logits: Tensor
    """A row for each row that is still being written."""

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        """Continue each of the `parents` rows by its token, and drop the others. None continues all, in order."""


class _Cached:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.takes = inspect.signature(model.forward).parameters
        self.cache: Any = None

    def _run(self, **inputs: Any) -> None:
        # transformers renamed this argument during 5.x.
        name = "cache" if "cache" in self.takes else "past_key_values"
        output = self.model(**inputs, **{name: self.cache}, use_cache=True)
        self.cache, self.logits = output[name], output.logits[:, -1].float()


class DecoderSteps(_Cached):
    """Prompts are padded on the left, so that all rows end together."""

    def __init__(self, model: Model, prompts: Tokens, device: torch.device) -> None:
        super().__init__(model)
        ids, real = (torch.from_numpy(a).to(device, torch.long) for a in prompts.padded(prompts.ids[0], left=True))
        self.real = real
        self._feed(ids)

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        if parents is not None:
            self.cache.reorder_cache(parents)
            self.real = self.real[parents]
        self.real = torch.cat([self.real, self.real.new_ones(len(tokens), 1)], 1)
        self._feed(tokens[:, None])

    def _feed(self, ids: Tensor) -> None:
        extras = {"position_ids": (self.real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], "logits_to_keep": 1}
        self._run(input_ids=ids, attention_mask=self.real, **{k: v for k, v in extras.items() if k in self.takes})


class Seq2SeqSteps(_Cached):
    def __init__(self, model: Model, states: Tensor, real: NDArray[np.bool_], first: int) -> None:
        super().__init__(model)
        self.states, self.real = states, torch.from_numpy(real).to(states.device, torch.long)
        self.advance(None, torch.full((len(states),), first, device=states.device))

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        if parents is not None and same_sources:
            self.cache.self_attention_cache.reorder_cache(parents)
        elif parents is not None:
            self.cache.reorder_cache(parents)
            self.states, self.real = self.states[parents], self.real[parents]
        source = BaseModelOutput(last_hidden_state=self.states)
        self._run(encoder_outputs=source, attention_mask=self.real, decoder_input_ids=tokens[:, None])
