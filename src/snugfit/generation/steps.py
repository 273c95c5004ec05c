"""A model's logits for the next token of many rows, from its own cache of keys and values."""

import inspect
import logging
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.modeling_outputs import MoEModelOutput

from snugfit.data.store.tokens import Tokens
from snugfit.models.source import Model
from snugfit.runtime.device import is_out_of_memory

log = logging.getLogger(__name__)


class Steps(Protocol):
    logits: Tensor
    """A row for each row that is still being generated."""

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        """Continue each of the `parents` rows by its token, and drop the others. None continues all, in order."""


class Cached:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.takes = inspect.signature(model.forward).parameters
        self.cache: Any = None

    def _run(self, **inputs: Any) -> Any:
        # transformers renamed this argument during 5.x.
        name = "cache" if "cache" in self.takes else "past_key_values"
        output = self.model(**inputs, **{name: self.cache}, use_cache=True)
        self.cache, self.logits = output[name], output.logits[:, -1].float()
        return output


class DecoderSteps(Cached):
    """Prompts are padded on the left, so that all rows end together.

    A model that has no cache, or whose cache cannot follow a batch, reads each row again for every token.
    """

    def __init__(self, model: Model, prompts: Tokens, device: torch.device) -> None:
        super().__init__(model)
        padded = prompts.padded(prompts.ids[0], left=True)
        self.ids, self.real = (torch.from_numpy(array).to(device, torch.long) for array in padded)
        self.has_cache = True
        self._feed(None, self.ids)

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        if parents is not None:
            self.ids, self.real = self.ids[parents], self.real[parents]
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.real = torch.cat([self.real, self.real.new_ones(len(tokens), 1)], 1)
        self._feed(parents, tokens[:, None])

    def _feed(self, parents: Tensor | None, ids: Tensor) -> None:
        if self.has_cache:
            try:
                return self._feed_cache(parents, ids)
            except (AttributeError, KeyError, ValueError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                log.debug("Generating without a KV cache, which failed with %r", error)
                self.has_cache, self.cache = False, None
        rows = (row[real.bool()][None] for row, real in zip(self.ids, self.real, strict=True))
        outputs = (self.model(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False) for row in rows)
        self.logits = torch.cat([output.logits[:, -1].to(torch.float32, copy=True) for output in outputs])

    def _feed_cache(self, parents: Tensor | None, ids: Tensor) -> None:
        if parents is not None:
            self.cache.reorder_cache(parents)
        extras = {"position_ids": (self.real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], "logits_to_keep": 1}
        self._run(input_ids=ids, attention_mask=self.real, **{k: v for k, v in extras.items() if k in self.takes})


class Seq2SeqSteps(Cached):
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
        # A superset of `BaseModelOutput`, with the fields that a mixture of experts reads.
        source = MoEModelOutput(last_hidden_state=self.states)
        self._run(encoder_outputs=source, attention_mask=self.real, decoder_input_ids=tokens[:, None])
