"""A reward model: a classifier with one logit, which reads a conversation with its answer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.config import Execution, Generation
from snugfit.data.conversations import Conversation, read_history
from snugfit.data.examples import Examples, chunks
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns, plain_texts
from snugfit.data.store.literals import Literals, TokenRules
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.store.tokens import Tokens, tokenize
from snugfit.data.table import Row, Table, as_text
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.objective import Objective
from snugfit.inference.loading import InferenceBudget, load, refuse_writing, tuned_network
from snugfit.inference.predictor import Predictor
from snugfit.inference.runtimes import OnnxModel
from snugfit.metrics import Array
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import Head, Model, ModelSource
from snugfit.tasks.alignment.comparisons import each_answer
from snugfit.tasks.alignment.reader import turns_in
from snugfit.tasks.alignment.schema import columns_to_reward
from snugfit.tasks.alignment.scores import Preferences
from snugfit.tasks.language.chat import Chat
from snugfit.tasks.language.problem import Limits, report_cuts
from snugfit.tasks.language.reader import PairReader
from snugfit.utils.deferred import torch
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.speedups.networks import Network

_INPUTS = ("prompt", "completion")


@dataclass(frozen=True)
class RewardEncoder:
    """A decoder reads its chat template's text, and keeps the end of a long one. An encoder reads a pair of texts."""

    source: ModelSource
    schema: Schema
    limits: Limits
    is_decoder: bool

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.source, self.schema, self.limits)

    @cached_property
    def literals(self) -> Literals:
        return self._chat.literals if self.is_decoder else TokenRules.of(self.limits).literals(self.source.tokenizer)

    def encode(self, examples: Examples) -> tuple[Tokens, int]:
        """Of whole conversations. Also return how many are truncated."""
        talks, most = [Conversation.from_text(text) for (text,) in examples.texts], self.limits.max_length
        if not self.is_decoder:
            pairs = [("\n\n".join(t["content"] for t in talk.turns[:-1]), talk.turns[-1]["content"]) for talk in talks]
            return tokenize(self.source.tokenizer, self.literals.escape_rows([*pairs]), most)
        texts = [self._chat.format.whole(*given) for given in zip(talks, examples.places, strict=True)]
        rows = [*self._chat.plain_ids(texts)]
        return Tokens.of([row[-most:] for row in rows]), sum(len(row) > most for row in rows)


class RewardObjective(Objective):
    """A row is `width` sequences, and its output their rewards. A pair has the Bradley-Terry loss."""

    uses_every_weight = True
    module: Model

    def __init__(self, module: Model, network: Network, cost: Cost, tokens: Tokens, width: int) -> None:
        self.module, self.network, self.cost, self.tokens, self.width = module, network, cost, tokens, width
        self.lengths = tokens.lengths.reshape(-1, width)
        self.weights = np.ones(len(self.lengths))

    def take(self, rows: Rows, limits: Rows | None = None) -> Tokens:
        places = (self.width * rows[:, None] + np.arange(self.width)).ravel()
        return self.tokens.take(places, None if limits is None else limits.repeat(self.width))

    def rewards(self, rows: Rows, rng_key: RngKey | None = None, recompute: bool = False) -> Any:
        """Rows can share their prompt only where the tokens that are read are named."""
        tokens = self.take(rows)
        rng_key = rng_key and replace(rng_key, slots=rng_key.slots.repeat(self.width))
        if not (getattr(self.network, "shares", False) and hasattr(self.module, "score")):
            return self.network(tokens, rng_key, recompute).reshape(-1, self.width)
        counted = tokens.positions * (tokens.ids != self.module.config.get_text_config().pad_token_id)
        read = np.full(len(tokens.ids), NO_TARGET)
        read[tokens.starts + np.maximum.reduceat(counted, tokens.starts)] = 0
        batch = Sequences(tokens, tokens).with_ids(tokens.ids, read)
        return self.network.marks(batch, rng_key, recompute)[: len(tokens.lengths)].reshape(-1, self.width)

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        rewards = self.rewards(rows, rng_key, options.recompute).float()
        return -torch.nn.functional.logsigmoid(rewards[:, 0] - rewards[:, -1]), rewards.detach()


@dataclass(frozen=True)
class RewardPredictor(Predictor):
    """`trained` is the schema of its training data."""

    source: ModelSource
    schema: Schema
    trained: Schema
    encoder: RewardEncoder
    model: Model
    network: Network
    room: InferenceBudget

    @classmethod
    def load(
        cls, source: ModelSource, stored: dict[str, Any], rules: TokenRules, execution: Execution,
        base: int | None, process_group: ProcessGroup,
    ) -> RewardPredictor:  # fmt: skip
        trained = Schema.from_json(stored["schema"])
        limits = replace(Limits(**{one.name: stored[one.name] for one in fields(Limits)}), **vars(rules))
        model, room = load(source, Head.LABELS, stored, execution, base, process_group)
        network, room = tuned_network(source, model, Head.LABELS, room, limits.max_length)
        encoder = RewardEncoder(source, trained, limits, stored["is_decoder"])
        return cls(source, replace(trained, text_columns=_INPUTS, prompt=None), trained, encoder, model, network, room)

    def match(self, table: Table, text: Columns, label: Columns) -> Schema:
        return self.schema.spec.match(table, self.trained, text, label, self.source.outline)

    def _rewards(self, conversations: Examples, width: int) -> Array:
        tokens, cut = self.encoder.encode(conversations)
        report_cuts(self.encoder.limits, len(tokens.lengths), cut)
        objective = RewardObjective(self.model, self.network, self.room.memory.cost, tokens, width)

        def work(rows: Rows, microbatch: MicrobatchConfig) -> Array:
            if isinstance(self.model, OnnxModel):
                return self.model.logits(objective.take(rows)).reshape(-1, width)
            return objective.rewards(rows).float().cpu().numpy()

        with self.room.running(objective, objective.cost.of_longest(objective.lengths)) as step_runner:
            return np.array(step_runner.each(objective.lengths, objective.cost, work))

    def _conversations(self, inputs: Sequence[Any]) -> Examples:
        if isinstance(inputs[0], list) and inputs[0] and isinstance(inputs[0][0], dict):
            turns = [read_history(given, f"input {number}") for number, given in enumerate(inputs, 1)]
        else:
            pairs = plain_texts(inputs, self.schema)
            turns = [
                [{"role": "user", "content": one}, {"role": "assistant", "content": other}] for one, other in pairs
            ]
        return Examples.of([((Conversation(own).to_text(),), ()) for own in turns])

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        return self.encoder.encode(self._conversations(inputs))[1]

    def predict_texts(
        self, inputs: Sequence[Any], how: Generation | None, watch: Any = None
    ) -> Iterator[dict[str, Any]]:
        """An input is a prompt and an answer, or a conversation's list of turns."""
        return self.predict_examples(self.schema, [self._conversations(inputs)], how)

    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        names, answer = columns_to_reward(table, text)
        prompt = self.trained.prompt if tuple(names) == self.trained.text_columns else None
        reader = PairReader(table, replace(self.schema, text_columns=tuple(names), label_columns=(), prompt=prompt))

        def read(row: Row) -> tuple[str]:
            cell = row[1][answer or names[0]]
            turns = turns_in(cell, table.where(row[0])) or [{"role": "assistant", "content": as_text(cell).strip()}]
            asked = reader.conversation(row) if turns[0]["role"] == "assistant" else Conversation([])
            return (Conversation([*asked.turns, *turns], asked.tools).to_text(),)

        parts = (Examples([*map(read, rows)], np.empty(0), [row[0] for row in rows], table) for rows in chunks(table))
        return self.schema, parts

    def predict_examples(
        self, schema: Schema, parts: Iterable[Examples], how: Generation | None = None
    ) -> Iterator[dict[str, Any]]:
        refuse_writing(schema.task, how)
        return ({"score": score} for part in parts for score in self._rewards(part, 1)[:, 0].tolist())

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        refuse_writing(schema.task, how)
        scored = [
            Preferences.of_rewards(self._rewards(answers, 2), answers.targets[:, 1].reshape(-1, 2))
            for answers in map(each_answer, parts)
        ]
        found = Preferences.joined(scored)
        return found.assess(), found.answers() if keeps else None
