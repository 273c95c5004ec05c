"""A decoder continues plain text, with no chat template."""

from collections.abc import Sequence

import numpy as np

from snugfit.data.examples import Examples
from snugfit.data.store.sequences import Encoded, Sequences
from snugfit.tasks.language.problem import LanguageProblem, in_pieces
from snugfit.tasks.language.reader import target_of


class CausalLm(LanguageProblem):
    def encode(self, examples: Examples) -> Encoded:
        most = self.limits.max_length
        given = [text for (text,) in examples.texts]
        if not self.schema.label_columns:
            # Pieces overlap by one token, so that every token is predicted once.
            texts = [
                np.array([*self.opening(text), *ids, self.end])
                for text, ids in zip(given, self.plain_ids(self.bare(given)), strict=True)
            ]
            pieces, owners = in_pieces(
                [[ids[at : at + most] for at in range(0, max(1, len(ids) - 1), most - 1)] for ids in texts]
            )
            return Encoded(Sequences.shifted([(ids, np.ones(len(ids), bool)) for ids in pieces]), owners)
        prompts, completions = self._prompts(given, examples.places), self.plain_ids(self._completions(examples))
        rows = [np.array([*prompt, *ids, self.end]) for prompt, ids in zip(prompts, completions, strict=True)]
        kept = [
            (ids[:most], np.arange(len(ids))[:most] >= len(prompt)) for ids, prompt in zip(rows, prompts, strict=True)
        ]
        return Encoded.of(Sequences.shifted(kept), sum(len(ids) > most for ids in rows))

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        given = [text for (text,) in examples.texts]
        if self.schema.label_columns:
            return self.bare(given, closes=False), self._completions(examples)
        return (), self.bare(given)

    def _completions(self, examples: Examples) -> list[str]:
        return self.bare([target_of(references) for references in examples.targets], opens=False)

    def _prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        """Without a template, a line break tells the model that the prompt has ended."""
        if self.schema.label_columns and not self.schema.prompt:
            texts = [text if text.endswith("\n") else f"{text}\n" for text in texts]
        return super()._prompts(texts, places)

    def decode(self, ids: Sequence[int]) -> str:
        """A continuation may start in mid-word or with a space, so nothing is stripped."""
        return self.tokenizer.decode(ids, skip_special_tokens=True)
