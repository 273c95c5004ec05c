"""A step of GRPO: sampled answers, each weighed by how its reward compares with the others for its prompt.

The samples are used for one update, so the policy's ratio to the one that drew them is 1, and nothing is clipped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows, share
from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.engine.objective import Objective
from snugfit.metrics import Array
from snugfit.runtime.device import upload
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.tasks.alignment.objective import sums_by_row
from snugfit.tasks.alignment.scores import Rewarded
from snugfit.utils.rng import RngKey

Reference = Callable[[Sequences, ForwardOptions], Tensor]
"""Each target's loss under the reference model."""
# TRL's, for the division by a spread.
_LEAST_SPREAD = 1e-4


def answered(prompts: Tokens, answers: Sequence[Sequence[int]]) -> Sequences:
    """Each prompt has equally many answers, which are the targets."""
    asked = (prompt for prompt in prompts.rows() for _ in range(len(answers) // len(prompts.lengths)))
    rows = [(np.append(prompt, ids), len(prompt)) for prompt, ids in zip(asked, answers, strict=True)]
    return Sequences.shifted([(ids, np.arange(len(ids)) >= read) for ids, read in rows])


@dataclass(frozen=True)
class Groups:
    """`rewards` are [prompts, answers], with NaN for an answer that has none."""

    rewards: Array

    @property
    def _known(self) -> np.ma.MaskedArray:
        return np.ma.masked_invalid(self.rewards)

    @property
    def is_tied(self) -> Array:
        return np.ma.filled(self._known.max(1) == self._known.min(1), True)

    @property
    def spreads(self) -> Array:
        return np.where(self.is_tied, 0, np.ma.filled(self._known.std(1, ddof=1), 0))

    def advantages(self, scale: str = "group") -> Array:
        """`scale` says by the spread of what they are divided: the group, the batch, or none."""
        centred = np.ma.filled(self._known - self._known.mean(1)[:, None], 0) * ~self.is_tied[:, None]
        spread = self.spreads[:, None] if scale == "group" else np.ma.filled(self._known.std(ddof=1), 0)
        return (centred if scale == "none" else centred / (spread + _LEAST_SPREAD)).ravel()

    def stats(self, rewarded: Rewarded) -> dict[str, float]:
        scores = rewarded.scores()
        own = {"reward_spread": float(self.spreads.mean()), "tied_groups": float(self.is_tied.mean())}
        parts = {name.replace("_", "/", 1): value for name, value in scores.items() if name.startswith("reward_")}
        return {"mean_reward": scores["mean_reward"], **own, "length": scores["length"], **parts}


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """peft's own way would also change which weights need a gradient."""
    layers = [
        part for part in model.modules() if hasattr(type(part), "enable_adapters") and hasattr(part, "disable_adapters")
    ]
    layers = [part for part in layers if not callable(part.disable_adapters)]
    try:
        for layer in layers:
            vars(layer)["_disable_adapters"] = True
        yield
    finally:
        for layer in layers:
            vars(layer)["_disable_adapters"] = False


def without_adapters(vocabulary: Vocabulary) -> Reference:
    def losses(batch: Sequences, options: ForwardOptions) -> Tensor:
        with adapters_off(vocabulary.model):
            return vocabulary.losses(batch, options=ForwardOptions(chunk=options.chunk))[0]

    return losses


@dataclass(frozen=True)
class Policy:
    """`beta` weighs the KL penalty towards the `reference`. A row saves the part `saved` of a shared prompt."""

    vocabulary: Vocabulary
    cost: Cost
    saved: float
    beta: float = 0.0
    reference: Reference | None = None


class Rollouts(Objective):
    """The step's loss is the sum over all targets of their row's `scale` times their loss.

    An answer with no advantage and no KL penalty is left out, so a tied group costs no pass. One always stays, since
    the optimizer still takes its step. `owners` has each remaining one's prompt.
    """

    uses_every_weight = True

    def __init__(self, policy: Policy, prompts: Tokens, sequences: Sequences, advantages: Array, scales: Array) -> None:
        kept = np.flatnonzero((scales != 0) & ((advantages != 0) | bool(policy.beta)))
        kept = kept if len(kept) else sequences.inputs.lengths.argsort()[:1]
        self.policy, self.module, self.cost = policy, policy.vocabulary.model, policy.cost
        self.sequences, self.advantages, self.scales = sequences.take(kept), advantages[kept], scales[kept]
        self.owners = kept // (len(advantages) // len(prompts.lengths))
        self.lengths, self.weights = self.sequences.lengths, np.full(len(kept), 1 / len(kept))
        self._savings = policy.saved * (prompts.lengths[self.owners] - 1)

    def _groups(self, rows: Rows) -> list[Rows]:
        return np.split(np.arange(len(rows)), np.flatnonzero(np.diff(self.owners[rows])) + 1) if len(rows) else []

    def share(self, rows: Rows, count: int) -> list[Rows]:
        """A group stays in one process."""
        groups = self._groups(rows)
        sizes = np.array([[self.lengths[rows[group]].sum()] for group in groups])
        return [
            np.concatenate([rows[:0], *(groups[one] for one in sorted(own))]) for own in share(sizes, Cost(), count)
        ]

    def cut(self, rows: Rows, limit: float) -> list[Rows]:
        """A group stays in one micro-batch if it fits one, so its prompt is read once."""

        def fits(places: Rows) -> bool:
            own = rows[places]
            return self.cost.of(self.lengths[own]) - self._savings[own[1:]] @ (np.diff(self.owners[own]) == 0) <= limit

        parts: list[Rows] = []
        for group in self._groups(rows):
            for piece in [group] if fits(group) else group[:, None]:
                if parts and fits(joined := np.concatenate([parts[-1], piece])):
                    parts[-1] = joined
                else:
                    parts.append(piece)
        return parts

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        policy, batch = self.policy, self.sequences.take(rows)
        by_target = np.stack([self.advantages[rows], self.scales[rows]]).repeat(batch.counts, 1).astype(np.float32)
        advantages, scales = upload(by_target, policy.vocabulary.network.device)
        if policy.reference is None:
            weighted = policy.vocabulary.losses(batch, 0.0, rng_key, options, advantages * scales, summed=True)[0]
            found = weighted - weighted.detach() - advantages * scales
        else:
            with torch.no_grad():
                reference = policy.reference(batch, options)
            losses = policy.vocabulary.losses(batch, 0.0, rng_key, options)[0]
            ratios, gaps = (losses.detach() - losses).exp(), losses - reference
            found = scales * ratios * (policy.beta * (gaps.exp() - gaps - 1) - advantages)
        sums = sums_by_row(found.float(), batch)
        return sums, sums.detach()
