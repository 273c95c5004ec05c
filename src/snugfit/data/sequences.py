"""Rows of a language task as tokens, each with the token that the model should predict there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.data.tokens import Tokens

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

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.stack([part.lengths for part in (self.source, self.inputs) if part], axis=1)

    @property
    def places(self) -> NDArray[np.int64]:
        """Of the inputs that have a target."""
        return np.flatnonzero(self.targets.ids != NO_TARGET)

    @property
    def counts(self) -> NDArray[np.int64]:
        """Each row's targets."""
        return np.add.reduceat(self.targets.ids != NO_TARGET, self.targets.starts, dtype=np.int64)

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
    """

    sequences: Sequences
    owners: NDArray[np.int64]
    cut: int = 0
    cut_targets: int = 0

    @classmethod
    def of(cls, sequences: Sequences, cut: int, cut_targets: int = 0) -> "Encoded":
        return cls(sequences, np.arange(len(sequences.inputs.lengths)), cut, cut_targets)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        parts = {name: part for name, part in vars(self.sequences).items() if isinstance(part, Tokens)}
        arrays = {f"{name}.{key}": array for name, part in parts.items() for key, array in part.to_arrays().items()}
        return arrays | {"owners": self.owners, "cut": np.array([self.cut, self.cut_targets])}

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> "Encoded":
        names = [name for name in ("inputs", "targets", "source") if f"{name}.ids" in arrays]
        parts = [Tokens(*(arrays[f"{name}.{key}"] for key in ("ids", "types", "lengths"))) for name in names]
        return cls(Sequences(*parts), arrays["owners"], *arrays["cut"].tolist())
