"""The answers that a preference is about, as tokens."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from snugfit.batching import Rows
from snugfit.data.examples import Examples
from snugfit.data.store import Array, Arrays
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.tasks.alignment.reader import answered, text_of
from snugfit.tasks.language.problem import LanguageProblem


def each_answer(examples: Examples) -> Examples:
    """A row for each answer, as a whole conversation. Its target is whether it is preferred, and its characters."""
    rows = [
        ((answered(prompt, answer),), (not side, len(text_of(answer))), place)
        for place, ((prompt,), target) in enumerate(zip(examples.texts, examples.targets, strict=True))
        for side, answer in enumerate(target)
        if answer
    ]
    texts, targets, places = zip(*rows, strict=True)
    numbers = [examples.numbers[place] for place in places] if examples.origin else ()
    return Examples([*texts], np.array(targets), numbers, examples.origin)


@dataclass(frozen=True)
class Comparisons:
    """`sequences` has each row's answers after their prompt: a chosen and a rejected one, or a single one.

    `is_good` and `sizes`, in characters, are [rows, answers].
    """

    sequences: Sequences
    is_good: Array
    sizes: Array

    @classmethod
    def encoded(cls, problem: LanguageProblem, examples: Examples) -> tuple["Comparisons", int]:
        """Also return how many rows are truncated."""
        answers = each_answer(examples)
        sequences = problem.encode(answers).sequences.take(np.arange(len(answers.texts)))
        is_good, sizes = answers.targets.T.reshape(2, len(examples.texts), -1)
        is_cut = (sequences.inputs.lengths >= problem.limits.max_length - 1) | (sequences.counts == 0)
        return cls(sequences, is_good.astype(bool), sizes), int(is_cut.reshape(is_good.shape).any(1).sum())

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Comparisons":
        return cls(Sequences.from_arrays(arrays), arrays["is_good"], arrays["sizes"])

    def to_arrays(self) -> Arrays:
        return self.sequences.to_arrays() | {"is_good": self.is_good, "sizes": self.sizes}

    @property
    def lengths(self) -> Rows:
        return self.sequences.inputs.lengths.reshape(self.is_good.shape)

    @property
    def counts(self) -> Rows:
        return self.sequences.counts.reshape(self.is_good.shape)

    def take(self, rows: Rows, limits: Rows | None = None) -> "Comparisons":
        width = self.is_good.shape[1]
        places = (width * rows[:, None] + np.arange(width)).ravel()
        sequences = self.sequences.take(places, None if limits is None else limits.repeat(width))
        return Comparisons(sequences, self.is_good[rows], self.sizes[rows])

    def keys(self) -> Array:
        """A hash of each answer's tokens, with its prompt's."""
        rows = zip(self.sequences.inputs.rows(), self.sequences.targets.rows(), strict=True)
        digests = (blake2b(np.concatenate(row).astype("<i4").tobytes(), digest_size=8).digest() for row in rows)
        return np.frombuffer(b"".join(digests), "<i8").reshape(self.is_good.shape)

    def mismatched(self, rows: Rows, partners: Rows, longest: int) -> "Comparisons":
        """The rows' prompts with their partners' answers, by which KTO tells how far the model has moved."""
        own, found = self.take(rows), []
        others = _whole(self.take(partners).sequences)
        for (ids, is_own), (other, is_answer) in zip(_whole(own.sequences), others, strict=True):
            answer = slice(int(is_answer.argmax()), None)
            start = ids[: int(is_own.argmax())]
            trained = np.concatenate([np.zeros(len(start), bool), is_answer[answer]])
            found.append((np.concatenate([start, other[answer]])[:longest], trained[:longest]))
        return Comparisons(Sequences.shifted(found), own.is_good, own.sizes)

    def with_prompt_targets(self) -> Sequences:
        """Every token of a preferred answer's sequence is a target, as in ORPO's language modeling loss."""
        inputs, targets = self.sequences.inputs, self.sequences.targets.ids
        is_added = (targets == NO_TARGET) & self.is_good.ravel().repeat(inputs.lengths)
        is_added[inputs.starts + inputs.lengths - 1] = False
        return self.sequences.with_ids(inputs.ids, np.where(is_added, np.roll(inputs.ids, -1), targets))


def _whole(sequences: Sequences) -> list[tuple[Array, Array]]:
    """Each one's ids, and which are its answer's."""
    rows = zip(sequences.inputs.rows(), sequences.targets.rows(), strict=True)
    return [(np.append(ids, targets[-1]), np.append(False, targets != NO_TARGET)) for ids, targets in rows]
