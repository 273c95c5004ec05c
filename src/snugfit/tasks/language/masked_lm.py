"""An encoder learns to fill in hidden tokens of unlabelled text."""

from collections.abc import Sequence

import numpy as np

from snugfit.batching import Rows
from snugfit.data.examples import Examples
from snugfit.data.store.sequences import NO_TARGET, Encoded, Sequences
from snugfit.data.store.tokens import Tokens, tokenize
from snugfit.errors import ModelError
from snugfit.tasks.language.problem import LanguageProblem, in_pieces
from snugfit.utils import rng as keys

# BERT's shares: of the chosen tokens, 80% are masked, 10% replaced at random, and 10% left.
_MASKED, _REPLACED = 0.8, 0.9


class MaskedLm(LanguageProblem):
    """Encoded rows have a target at every token that may be chosen."""

    @property
    def mask(self) -> int:
        if self.tokenizer.mask_token_id is None:
            raise ModelError(f"{self.source.name} has no mask token, which masked-lm needs. Choose another --model.")
        return self.tokenizer.mask_token_id

    def encode(self, examples: Examples) -> Encoded:
        opening, closing = self.frame
        room = self.limits.max_length - len(opening) - len(closing)
        texts = self.plain_ids(self.sides(examples)[0])
        pieces, owners = in_pieces(
            [
                [
                    np.array(opening + ids[at : at + room] + closing or [self.mask])
                    for at in range(0, len(ids) or 1, room)
                ]
                for ids in texts
            ]
        )
        inputs = Tokens.of(pieces)
        is_special = np.isin(inputs.ids, [self.mask, *self.tokenizer.all_special_ids])
        return Encoded(
            Sequences(inputs, inputs).with_ids(inputs.ids, np.where(is_special, NO_TARGET, inputs.ids)), owners
        )

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        return self.bare([text for (text,) in examples.texts]), ()

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> tuple[Tokens, int]:
        """Texts to fill in, whose mask tokens stay tokens."""
        literals = self.literals.without(self.tokenizer.mask_token)
        return tokenize(self.tokenizer, [(literals.escape(text),) for text in texts], self.limits.max_length)

    def counts(self, sequences: Sequences) -> Rows:
        """A fixed number for each row, so that a step's denominator is known before its masks are."""
        open_tokens = sequences.counts
        return np.minimum(open_tokens, np.maximum(1, np.rint(self.limits.mask_share * open_tokens))).astype(np.int64)

    def batch(self, sequences: Sequences, rng_key: keys.RngKey | None) -> Sequences:
        """In training, masks are keyed like dropout. In evaluation they depend on the row's tokens alone."""
        inputs, targets = sequences.inputs, sequences.targets.ids
        if rng_key:
            row_keys = keys.mix(rng_key.seed, keys.MASKING, rng_key.step, rng_key.slots)
        else:
            row_keys = np.add.reduceat(keys.mix(keys.MASKING, inputs.ids, inputs.positions), inputs.starts)
        rank, action, other = keys.uniform(row_keys.repeat(inputs.lengths), inputs.positions, np.arange(3)[:, None])
        rows = np.arange(len(inputs.lengths)).repeat(inputs.lengths)
        chosen = np.empty(len(rows), bool)
        chosen[np.lexsort((rank, targets == NO_TARGET, rows))] = inputs.positions < self.counts(sequences)[rows]
        shown = np.where(action < _MASKED, self.mask, (other * len(self.tokenizer)).astype(np.int64))
        shown = np.where(chosen & (action < _REPLACED), shown, inputs.ids)
        return sequences.with_ids(shown, np.where(chosen, targets, NO_TARGET))
