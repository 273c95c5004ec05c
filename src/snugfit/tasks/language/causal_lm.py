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
        prompts = self._prompts([text for (text,) in examples.texts], examples.places)
        if not self.schema.label_columns:
            # Pieces overlap by one token, so that every token is predicted once.
            texts = [np.array([*ids, self.end]) for ids in prompts]
            pieces, owners = in_pieces(
                [[ids[at : at + most] for at in range(0, max(1, len(ids) - 1), most - 1)] for ids in texts]
            )
            return Encoded(Sequences.shifted([(ids, np.ones(len(ids), bool)) for ids in pieces]), owners)
        completions = self.plain_ids([target_of(references) for references in examples.targets])
        rows = [np.array([*prompt, *ids, self.end]) for prompt, ids in zip(prompts, completions, strict=True)]
        kept = [
            (ids[:most], np.arange(len(ids))[:most] >= len(prompt)) for ids, prompt in zip(rows, prompts, strict=True)
        ]
        return Encoded.of(Sequences.shifted(kept), sum(len(ids) > most for ids in rows))

    def _prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        """Without a template, a line break tells the model that the prompt has ended."""
        if self.schema.label_columns and not self.schema.prompt:
            texts = [text if text.endswith("\n") else f"{text}\n" for text in texts]
        return super()._prompts(texts, places)

    def decode(self, ids: Sequence[int]) -> str:
        """A continuation may start in mid-word or with a space, so nothing is stripped."""
        return self.tokenizer.decode(ids, skip_special_tokens=True)
