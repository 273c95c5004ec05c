"""A decoder learns the assistant's turns of conversations."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from snugfit.data.conversations import Conversation, is_trained
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.store import Array
from snugfit.data.store.literals import Literals, encode
from snugfit.data.store.sequences import Encoded, Sequences
from snugfit.data.store.tokens import portions
from snugfit.errors import ModelError
from snugfit.models.source import Model, ModelSource
from snugfit.tasks.language.chat_format import ChatFormat, Rendered
from snugfit.tasks.language.chat_turns import TurnFormat
from snugfit.tasks.language.problem import LanguageProblem, Limits, in_pieces


class Chat(LanguageProblem):
    usual_length = 1024

    def __init__(self, source: ModelSource, schema: Schema, limits: Limits) -> None:
        super().__init__(source, schema, limits)
        spell = self.tokenizer.convert_ids_to_tokens
        is_first = self.rules.data_version == 1 and self.rules.lets_through
        end = spell(self.end)
        self.format = ChatFormat(self.tokenizer, end) if is_first else TurnFormat(self.tokenizer, end, self.rules)
        self.format.provide_template("".join(spell(self.frame[0])))

    @cached_property
    def literals(self) -> Literals:
        return self.format.literals

    def encode(self, examples: Examples) -> Encoded:
        if not self.tokenizer.is_fast:
            raise ModelError(
                f"The tokenizer of {self.source.name} gives no character offsets, which chat needs. Choose a --model "
                "with a fast tokenizer."
            )
        firsts, further, owners, cut, lost, places = [], [], [], 0, [], examples.places
        for start, end in portions(examples.texts):
            talks = [Conversation.from_text(text) for (text,) in examples.texts[start:end]]
            written = [self.format.answered(*given) for given in zip(talks, places[start:end], strict=True)]
            lost += [self.format.lost(*given) for given in zip(talks, written, strict=True)]
            pieces, rows = in_pieces(written)
            sequences, is_cut = self._tokenized(pieces)
            firsts.append(Sequences.shifted(sequences[: len(talks)]))
            further.append(Sequences.shifted(sequences[len(talks) :]))
            owners.append(start + rows[len(talks) :])
            cut += len(set(rows[is_cut]))
        return Encoded(
            Sequences.joined([*firsts, *further]),
            np.concatenate([np.arange(len(lost)), *owners]),
            cut,
            lost=dict(zip(("lost-reasoning", "lost-turns"), np.array(lost).T, strict=True)),
        )

    def _tokenized(self, pieces: Sequence[Rendered]) -> tuple[list[tuple[list[int], Array]], list[bool]]:
        """Each text's ids with which of them are trained, and whether it loses any of those."""
        most, rows, is_cut = self.limits.max_length, [], []
        for start, end in portions([(piece.text,) for piece in pieces]):
            texts = [piece.text for piece in pieces[start:end]]
            found = encode(self.tokenizer, texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            for ids, offsets, piece in zip(found["input_ids"], found["offset_mapping"], pieces[start:end], strict=True):
                firsts, ends = np.array(offsets).T
                trained = np.any([(ends > first) & (firsts < last) for first, last in piece.spans], axis=0)
                is_cut.append(bool(trained[most:].any()))
                rows.append((ids[:most], trained[:most]))
        return rows, is_cut

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        reasoning, read, written = self.format.reasoning, [], []
        own = self.literals.without(*reasoning.tags)
        for (text,) in examples.texts:
            turns = Conversation.from_text(text).turns
            thoughts = [reasoning.of(turn) for turn in turns if is_trained(turn)]
            read.append(self.literals.escape(" ".join(turn["content"] for turn in turns if not is_trained(turn))))
            written.append(own.escape(" ".join(part for one in thoughts for part in (one.text, one.answer) if part)))
        return read, written

    def _prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        given = zip(texts, places, strict=True)
        return list(self.plain_ids([self.format.question(Conversation.from_text(t).question(), at) for t, at in given]))

    def stops(self, model: Model) -> list[int]:
        return list(dict.fromkeys([*super().stops(model), *self.tokenizer.convert_tokens_to_ids(self.format.stops)]))
