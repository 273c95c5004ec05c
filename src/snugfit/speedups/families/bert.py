"""BERT and the models that keep its layer: RoBERTa, XLM-R and DistilBERT."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from snugfit.models.layers import is_plain
from snugfit.speedups.families.base import Family
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries


class Bert(Family):
    skips_own_projections = True

    def embed(self, layout: Layout) -> Tensor:
        return self.base.embeddings(
            input_ids=layout.ids[:, None],
            token_type_ids=layout.types[:, None],
            position_ids=self.positions(layout)[:, None],
        )

    def positions(self, layout: Layout) -> Tensor:
        return layout.positions

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        picked = queries.pick(hidden)
        attended = self.attend(layer.attention.self, picked, hidden, queries, shared)
        with queries.dropout():
            hidden = layer.attention.output(attended, picked)
            return layer.output(layer.intermediate(hidden), hidden)

    def attend(self, attention: Any, picked: Tensor, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        if queries.first_only and all(map(is_plain, self.projections(attention))):
            return self._attend_from_first(attention, picked, hidden, queries)
        query, key, value = self.project(attention, picked, hidden, queries)
        return queries.attend(query, key, value, attention.dropout.p, query.shape[-1] ** -0.5)

    def _attend_from_first(self, attention: Any, first: Tensor, hidden: Tensor, queries: Queries) -> Tensor:
        """With one query a row, no token needs a key or a value: q(Wx) is (qW)x, and a sum of Wx is W of the sum.

        The key's bias adds the same to all of a query's scores, so softmax ignores it.
        """
        to_query, to_key, to_value = self.projections(attention)
        layout, width = queries.layout, hidden.shape[1]
        rows = layout.to_grid(hidden, 1)[0]
        query = to_query(first).view(len(first), self.heads, -1).transpose(0, 1)
        scores = (query @ to_key.weight.view(self.heads, -1, width)).transpose(0, 1) @ rows.mT
        scale = query.shape[-1] ** -0.5
        weights = queries.weigh(scores.transpose(0, 1)[:, :, None], layout.real[:, None], attention.dropout.p, scale)
        mixed = (weights[:, :, 0].transpose(0, 1) @ rows).transpose(0, 1)
        values = mixed @ to_value.weight.view(self.heads, -1, width).mT
        return (values + weights.sum(-1) * to_value.bias.view(self.heads, 1, -1)).transpose(0, 1).flatten(1)

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        ops, first = step.read, layer.attention.output
        branch = ops.linear(ops.pick(self.fused_attend(layer.attention.self, normed, step)), first.dense)
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, first.dropout.p, first.LayerNorm, post=True)
        return self.fused_feed_forward(layer, hidden, normed, ops)

    def fused_feed_forward(self, layer: Any, hidden: Tensor, normed: Tensor, ops: FusedOps) -> Stream:
        inner, second = layer.intermediate, layer.output
        branch = ops.linear(ops.activate(ops.linear(normed, inner.dense), inner.intermediate_act_fn), second.dense)
        return ops.add_norm(hidden, branch, second.dropout.p, second.LayerNorm, post=True)

    def fused_attend(self, attention: Any, normed: Tensor, step: LayerPass) -> Tensor:
        query, key, value = self.fused_project(attention, normed, step.every)
        return step.every.attend(query, key, value, attention.dropout.p, query.shape[-1] ** -0.5)

    def fused_project(self, attention: Any, normed: Tensor, ops: FusedOps) -> tuple[Tensor, ...]:
        return ops.linear(normed, *self.projections(attention)).unflatten(1, (3, self.heads, -1)).unbind(1)

    def projections(self, attention: Any) -> tuple[Any, Any, Any]:
        return attention.query, attention.key, attention.value

    def project(self, attention: Any, picked: Tensor, hidden: Tensor, queries: Queries) -> list[Tensor]:
        query, *others = self.projections(attention)
        grids = [queries.layout.to_grid(linear(hidden), self.heads) for linear in others]
        return [queries.to_grid(query(picked), self.heads), *grids]

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.base.pooler(pooled[:, None])))

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.model.cls.predictions.transform(hidden)


class Roberta(Bert):
    def positions(self, layout: Layout) -> Tensor:
        """They start after the padding id, and skip a padding token that is written in the text."""
        padding = self.model.config.pad_token_id
        counts = (layout.ids != padding).long()
        seen = counts.cumsum(0)
        return (seen - (seen - counts)[layout.starts][layout.row]) * counts + padding

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(pooled[:, None])

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head.layer_norm(functional.gelu(self.model.lm_head.dense(hidden)))


class DistilBert(Bert):
    @property
    def layers(self) -> Any:
        return self.base.transformer.layer

    def embed(self, layout: Layout) -> Tensor:
        return self.base.embeddings(input_ids=layout.ids[:, None], position_ids=layout.positions[:, None])

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        picked = queries.pick(hidden)
        attended = self.attend(layer.attention, picked, hidden, queries, shared)
        hidden = layer.sa_layer_norm(layer.attention.out_lin(attended) + picked)
        with queries.dropout():
            return layer.output_layer_norm(layer.ffn(hidden) + hidden)

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        ops, ffn = step.read, layer.ffn
        branch = ops.linear(ops.pick(self.fused_attend(layer.attention, normed, step)), layer.attention.out_lin)
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, 0, layer.sa_layer_norm, post=True)
        branch = ops.linear(ops.activate(ops.linear(normed, ffn.lin1), ffn.activation), ffn.lin2)
        return ops.add_norm(hidden, branch, ffn.dropout.p, layer.output_layer_norm, post=True)

    def projections(self, attention: Any) -> tuple[Any, Any, Any]:
        return attention.q_lin, attention.k_lin, attention.v_lin

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.model.pre_classifier(pooled).relu()))

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.model.vocab_layer_norm(self.model.activation(self.model.vocab_transform(hidden)))
