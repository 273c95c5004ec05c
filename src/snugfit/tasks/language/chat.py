"""A decoder learns the assistant's turns of conversations."""

from collections.abc import Sequence

import numpy as np

from snugfit.data.conversations import Conversation
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.store.sequences import Encoded, Sequences
from snugfit.data.store.tokens import portions
from snugfit.errors import ModelError
from snugfit.models.source import Model, ModelSource
from snugfit.tasks.language.chat_format import ChatFormat
from snugfit.tasks.language.problem import LanguageProblem, Limits


class Chat(LanguageProblem):
    usual_length = 1024

    def __init__(self, source: ModelSource, schema: Schema, limits: Limits) -> None:
        super().__init__(source, schema, limits)
        spell = self.tokenizer.convert_ids_to_tokens
        self.format = ChatFormat(self.tokenizer, spell(self.end))
        self.format.provide_template("".join(spell(self.frame[0])))

    def encode(self, examples: Examples) -> Encoded:
        if not self.tokenizer.is_fast:
            raise ModelError(f"The tokenizer of {self.source.name} gives no offsets, which chat needs. Choose another.")
        most, parts, cut, places = self.limits.max_length, [], 0, examples.places
        for start, end in portions(examples.texts):
            given = zip(examples.texts[start:end], places[start:end], strict=True)
            texts, spans = zip(
                *(self.format.answered(Conversation.from_text(t), at) for (t,), at in given), strict=True
            )
            encoded = self.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            rows = []
            for ids, offsets, turns in zip(encoded["input_ids"], encoded["offset_mapping"], spans, strict=True):
                firsts, ends = np.array(offsets).T
                trained = np.any([(ends > first) & (firsts < last) for first, last in turns], axis=0)
                cut += bool(trained[most:].any())
                rows.append((ids[:most], trained[:most]))
            parts.append(Sequences.shifted(rows))
        return Encoded.of(Sequences.joined(parts), cut)

    def _prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        given = zip(texts, places, strict=True)
        return list(self.plain_ids([self.format.question(Conversation.from_text(t).question(), at) for t, at in given]))

    def stops(self, model: Model) -> list[int]:
        return list(dict.fromkeys([*super().stops(model), self.tokenizer.convert_tokens_to_ids(self.format.stop)]))
