"""What the tuned path must know of an architecture."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from snugfit.models.source import Model
from snugfit.speedups.packing import Layout, Queries


class Family(ABC):
    """Runs a stock model's own modules on packed tokens, and changes nothing in the model.

    It reaches them by the names of their weights. Checkpoints freeze those, while `forward` methods move between
    releases of transformers. Dropout must be called in the stock model's order.
    """

    # What a layer keeps for the backward pass: copies of its inner width for a token, and numbers for each head and
    # pair of tokens.
    inner_copies = 2
    pair_copies = 2

    def __init__(self, model: Model) -> None:
        self.model = model
        self.base = model.base_model
        self.heads: int = model.config.num_attention_heads

    @staticmethod
    def covers(config: Any) -> bool:
        return not getattr(config, "is_decoder", False)

    @property
    def reads_first_token(self) -> bool:
        """If so, the last layer computes no other."""
        return True

    @property
    def layers(self) -> Any:
        return self.base.encoder.layer

    @abstractmethod
    def embed(self, layout: Layout) -> Tensor:
        """Each token goes in as a row of its own, [tokens, 1], and comes out as [tokens, 1, width]."""

    def shared(self, hidden: Tensor, layout: Layout) -> Any:
        """Whatever all layers need of this micro-batch."""
        return None

    @abstractmethod
    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor: ...

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return hidden

    @abstractmethod
    def head(self, pooled: Tensor) -> Tensor: ...
