"""A sentence embedding model as a stock classifier.

Such a model was trained for the mean of its tokens' states, while a stock classifier reads only the first token. So the
classifier gets one more layer, whose weights are set to put that mean in the first token's place.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from snugfit.models import hub
from snugfit.models.source import Head, Model, ModelSource, output_layer
from snugfit.utils import files
from snugfit.utils.deferred import nn, torch

_POOLING = "1_Pooling/config.json"
# A layer of theirs normalises after each sum, and their head has a dense layer and tanh before its output layer.
_FAMILIES = ("bert", "roberta", "xlm-roberta", "mpnet")
# Of the values and again of attention's output, so that the mean outweighs the first token's own state.
_GAIN = 8.0
# Here tanh is nearly linear.
_DENSE_GAIN = 0.5


def is_mean_pooled(name: str) -> bool:
    """Whether sentence-transformers saved it so, in one of those families. `name` is a folder, or has its commit."""
    if not Path(name).exists():
        hub.download(name, [_POOLING], if_there=True)
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        pooling, config = (files.read_json(hub.folder_of(name) / file) for file in (_POOLING, "config.json"))
        is_mean = pooling.get("pooling_mode_mean_tokens") or pooling.get("pooling_mode") == "mean"
        return bool(is_mean) and config["model_type"] in _FAMILIES
    return False


class PooledSource(ModelSource):
    """Its config has the further layer."""

    @classmethod
    def of(cls, source: ModelSource) -> PooledSource:
        config = copy.deepcopy(source.config)
        config.num_hidden_layers += 1
        return cls(**{field.name: getattr(source, field.name) for field in fields(source)} | {"config": config})

    def load_classifier(
        self, labels: Sequence[str], problem_type: str | None, precision: str, head: Head = Head.LABELS
    ) -> tuple[Model, set[str], bool]:
        model, new, _ = super().load_classifier(labels, problem_type, precision, head)
        layer, output = model.base_model.encoder.layer[-1], output_layer(model)
        _, _, value, attended, _, _ = linears = [part for part in layer.modules() if isinstance(part, nn.Linear)]
        dense = [part for part in model.modules() if isinstance(part, nn.Linear) and part is not output][-1]
        # With no queries or keys, attention is even. Their gradients are zero too, and so are the feed-forward's.
        with torch.no_grad():
            for linear in [*linears, dense]:
                linear.weight.zero_()
                linear.bias.zero_()
            for linear, gain in ((value, _GAIN), (attended, _GAIN), (dense, _DENSE_GAIN)):
                linear.weight.fill_diagonal_(gain)
        return model, new, False

    def _warn_of(self, missing: set[str]) -> None:
        super()._warn_of({name for name in missing if f".layer.{self.config.num_hidden_layers - 1}." not in name})
