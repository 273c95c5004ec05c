"""What the padding-free path must know of an architecture."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from snugfit.models.layers import dropout_rates
from snugfit.models.source import Head, Model
from snugfit.speedups.copies import Copies
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries


@dataclass(frozen=True)
class Source:
    """An encoder's output, packed. If it `was_given`, the encoder has not run in this pass."""

    states: Tensor
    layout: Layout
    was_given: bool = False


class Family(Copies, ABC):
    """Runs a stock model's own modules on packed tokens, and changes nothing in the model.

    It reaches them by the names of their weights. Checkpoints freeze those, while `forward` methods move between
    releases of transformers. Dropout must be called in the stock model's order.

    A layer is written twice: `layer` does the least arithmetic, for a CPU, and `fused_layer` the fewest launches.
    """

    # `pair_copies` under the attention kernel, which keeps only what a bias needs.
    fused_pair_copies = 0
    # The share of those copies that a layer keeps under the CPU kernels.
    kept_by_cpu_kernels = 1.0
    # Whether it generates faster on a CPU with larger micro-batches. Llama does not, and takes twice the memory.
    gains_from_size = False
    # Whether `layer` spares most of its projections where only the first token is read, and takes `fused_shared`.
    skips_own_projections = False
    # If not, the stock model runs its layers, and there is no `embed`, `layer` or `fused_layer`, nor a fixed shape.
    has_own_layers = True

    serves: tuple[Head, ...] = (Head.LABELS, Head.TAGS, Head.ANSWERS, Head.MASKED, Head.STATES)
    encoder: "Family | None" = None

    def __init__(self, model: Model) -> None:
        self.model = model
        self.base = model.base_model
        self.heads: int = model.config.get_text_config().num_attention_heads

    @staticmethod
    def covers(config: Any) -> bool:
        return not getattr(config, "is_decoder", False)

    @property
    def reads_first_token(self) -> bool:
        """If so, the last layer computes no other."""
        return True

    @property
    def shares_prefixes(self) -> bool:
        """Whether a token's state in training depends on nothing but the tokens before it."""
        return False

    def skips_source_projections(self, length: int) -> bool:
        """Whether `layer` computes no key or value for an encoder's tokens, given targets of up to this length."""
        return False

    def pooled_token(self, layout: Layout) -> Tensor | None:
        """The one token of each row that a classifier reads, where that is not the first."""
        return None

    @property
    def layers(self) -> Any:
        return self.base.encoder.layer

    def embed(self, layout: Layout) -> Tensor:
        """Each token goes in as a row of its own, [tokens, 1], and comes out as [tokens, 1, width]."""
        raise NotImplementedError

    def shared(self, hidden: Tensor, layout: Layout, source: Source | None) -> Any:
        """Whatever all layers need of this micro-batch."""
        return None

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        raise NotImplementedError

    def fused_shared(self, hidden: Tensor, ops: FusedOps, source: Source | None) -> Any:
        return None

    def first_norm(self, layer: Any) -> Any:
        """In a model that normalises before attention. It is fused with the sum that ends the layer before."""
        return None

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        raise NotImplementedError

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return hidden

    def head(self, pooled: Tensor) -> Tensor:
        """A classifier's logits."""
        return self.model.score(pooled)

    def states(self, hidden: Tensor) -> Tensor:
        """From the last layer's output to the base model's."""
        return hidden

    def marks(self, hidden: Tensor) -> Tensor:
        """Each token's logits: for its tags, or for starting and ending an answer."""
        hidden = self.model.dropout(hidden) if hasattr(self.model, "dropout") else hidden
        return (self.model.qa_outputs if hasattr(self.model, "qa_outputs") else self.model.classifier)(hidden)

    @abstractmethod
    def predictors(self, hidden: Tensor) -> Tensor:
        """From the last layer's output to what the vocabulary's layer, or a decoder, takes."""


class Decoder(Family):
    """Each token sees only those before it, so a classifier reads the last."""

    serves = (Head.LABELS, Head.CAUSAL, Head.STATES)

    @staticmethod
    def covers(config: Any) -> bool:
        return not getattr(config, "add_cross_attention", False)

    @property
    def reads_first_token(self) -> bool:
        return False

    @cached_property
    def shares_prefixes(self) -> bool:
        """Not with dropout or router noise, which differ from row to row."""
        return not dropout_rates(self.model)

    def states(self, hidden: Tensor) -> Tensor:
        return self.predictors(hidden)

    def marks(self, hidden: Tensor) -> Tensor:
        """A classifier's logits, if it were to read these tokens."""
        return self.head(self.predictors(hidden))

    def pooled_token(self, layout: Layout) -> Tensor:
        """The last that is not the padding token, which a text may spell out."""
        counted = layout.positions * (layout.ids != self.model.config.get_text_config().pad_token_id)
        return layout.starts + layout.to_grid(counted[:, None], 1)[0, :, :, 0].amax(1)
