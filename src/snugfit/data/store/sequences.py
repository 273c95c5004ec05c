"""Rows of a language task as tokens, each with the token that the model should predict there."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.data.store.tokens import Tokens

NO_TARGET = -1


@dataclass(frozen=True)
class Sequences:
    """`targets` has the rows of `inputs`. `source` is what an encoder reads first.

    `read` is the encoder's packed output, where that is at hand already.
    """

    inputs: Tokens
    targets: Tokens
    source: Tokens | None = None
    read: Any = None

    @classmethod
    def shifted(cls, rows: Sequence[tuple[Any, NDArray[np.bool_]]]) -> "Sequences":
        """From each row's ids and which are trained. A token is predicted from the one before it.

        What follows a row's last target is left out. A row with no target keeps one token.
        """
        inputs, targets = [], []
        for ids, trained in rows:
            wanted = np.where(trained, ids, NO_TARGET)[1:]
            end = int(np.flatnonzero(wanted != NO_TARGET).max(initial=-1)) + 1
            inputs.append(np.asarray(ids[:end] if end else [0]))
            targets.append(wanted[:end] if end else np.array([NO_TARGET]))
        return cls(Tokens.of(inputs), Tokens.of(targets))

    @classmethod
    def joined(cls, parts: Sequence["Sequences"]) -> "Sequences":
        sources = [part.source for part in parts if part.source]
        inputs, targets = Tokens.joined([p.inputs for p in parts]), Tokens.joined([p.targets for p in parts])
        return cls(inputs, targets, Tokens.joined(sources) if sources else None)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        if self.source is None:
            return self.inputs.lengths[:, None]
        return np.stack([self.source.lengths, self.inputs.lengths], axis=1)

    @property
    def places(self) -> NDArray[np.int64]:
        """Of the inputs that have a target."""
        return np.flatnonzero(self.targets.ids != NO_TARGET)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """Each row's targets."""
        return self.targets.count_in_rows(lambda ids: ids != NO_TARGET)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        source = {f"source.{name}": array for name, array in self.source.to_arrays().items()} if self.source else {}
        return self.inputs.to_arrays() | {"targets": self.targets.ids} | source

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> "Sequences":
        inputs = Tokens.from_arrays(arrays)
        source = Tokens.from_arrays(arrays, "source.") if "source.ids" in arrays else None
        return cls(inputs, inputs.with_ids(arrays["targets"]), source)

    def take(self, rows: NDArray[np.int64], limits: NDArray[np.int64] | None = None) -> "Sequences":
        source = self.source.take(rows, limits) if self.source else None
        return Sequences(self.inputs.take(rows, limits), self.targets.take(rows, limits), source)

    def with_ids(self, inputs: NDArray[Any], targets: NDArray[Any]) -> "Sequences":
        return replace(
            self,
            inputs=replace(self.inputs, ids=inputs.astype(np.int32)),
            targets=replace(self.targets, ids=targets.astype(np.int32)),
        )


@dataclass(frozen=True)
class Encoded:
    """The first sequences are the rows, in order. Those after them are the further pieces of long plain texts.

    `owners` has the row of each. `cut` and `cut_targets` count the truncated rows and seq2seq targets.
    `lost` has, for each kind of finding, whether a chat template loses that of each row.
    """

    sequences: Sequences
    owners: NDArray[np.int64]
    cut: int = 0
    cut_targets: int = 0
    lost: dict[str, NDArray[np.bool_]] = field(default_factory=dict)

    @classmethod
    def of(cls, sequences: Sequences, cut: int, cut_targets: int = 0) -> "Encoded":
        return cls(sequences, np.arange(len(sequences.inputs.lengths)), cut, cut_targets)


def probe_of(sequences: Sequences) -> Sequences:
    """These rows, with targets at most of their tokens whatever the task."""
    inputs = sequences.inputs
    aimed = (inputs.lengths.repeat(inputs.lengths) - inputs.positions) % 4 != 0
    return sequences.with_ids(inputs.ids, np.where(aimed, inputs.ids[::-1], NO_TARGET))
