"""Choosing tokens: greedily, by sampling or by beam search. A row leaves the batch as soon as it is finished."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from snugfit.config import Generation
from snugfit.utils import rng as keys
from snugfit.utils.deferred import torch, transformers

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.generation.steps import Steps

_SAMPLED_AT_ONCE, _USUAL_NUCLEUS = 32, 512


class Logprob(NamedTuple):
    """A token's log probability under the model, before any rule or temperature. `top` has the likeliest ids' too."""

    value: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Request:
    """`context` is what the decoder has read, and `most` how many tokens it may add. `number` keys its sample.

    `watch` is told the tokens so far after each one, and returns whether to stop. A beam search tells it none.
    With `top_logprobs`, even 0, each token that is `written` has an entry in `logprobs`.
    """

    context: list[int]
    most: int
    number: int
    stops: Sequence[int]
    how: Generation
    rules: Sequence[Any] = ()
    watch: Callable[[list[int]], bool] | None = None
    top_logprobs: int | None = None
    written: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    is_finished: bool = False

    @property
    def longest(self) -> int:
        return len(self.context) + self.most

    def is_done(self, written: list[int]) -> bool:
        return bool(self.watch and self.watch(written)) or written[-1] in self.stops or len(written) >= self.most

    def ruled(self, written: list[int], scores: Tensor) -> Tensor:
        ids = torch.tensor([self.context + written], device=scores.device)
        for rule in self.rules:
            scores = rule(ids, scores[None])[0]
        return scores


@dataclass(frozen=True)
class Penalties:
    """OpenAI's: for each use of a token in the answer, and for any use. The answer follows `read` tokens."""

    read: int
    frequency: float
    presence: float

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        counts = torch.bincount(ids[0, self.read :], minlength=scores.shape[1])
        return scores - self.frequency * counts - self.presence * (counts > 0)


def rules_of(config: Any, context: int, most: int, stops: list[int], device: torch.device) -> list[Any]:
    """The constraints in a model's generation config, in the order in which stock `generate` applies them."""
    library, rules = transformers, []
    for name, build in (
        ("sequence_bias", library.SequenceBiasLogitsProcessor),
        ("repetition_penalty", lambda penalty: library.RepetitionPenaltyLogitsProcessor(float(penalty))),
        ("no_repeat_ngram_size", library.NoRepeatNGramLogitsProcessor),
        ("bad_words_ids", lambda words: library.NoBadWordsLogitsProcessor(words, stops)),
        ("min_length", lambda least: library.MinLengthLogitsProcessor(least, stops, device)),
        ("min_new_tokens", lambda least: library.MinNewTokensLengthLogitsProcessor(context, least, stops, device)),
        ("forced_bos_token_id", library.ForcedBOSTokenLogitsProcessor),
        ("forced_eos_token_id", lambda end: library.ForcedEOSTokenLogitsProcessor(context + most, end, device)),
        ("suppress_tokens", lambda ids: library.SuppressTokensLogitsProcessor(ids, device)),
    ):
        value = getattr(config, name, None)
        if value is not None and (name.endswith("_id") or value) and (name, value) != ("repetition_penalty", 1):
            rules.append(build(value))
    return rules


def one_by_one(steps: Steps, requests: Sequence[Request]) -> list[list[int]]:
    """Each row's tokens, with its stop token if it reached one."""
    live = list(requests)
    for request in requests:
        del request.written[:], request.logprobs[:]
    while True:
        extend(live, steps.logits)
        going = [n for n, request in enumerate(live) if not request.is_finished]
        if not going:
            return [request.written for request in requests]
        parents, tokens = torch.tensor([going, [live[n].written[-1] for n in going]], device=steps.logits.device)
        steps.advance(parents if len(going) < len(live) else None, tokens)
        live = [live[n] for n in going]


def extend(requests: Sequence[Request], logits: Tensor) -> None:
    """Add a token to each. Nothing changes until all are chosen, so running out of memory loses none."""
    scores = logits
    if any(request.rules for request in requests):
        scores = torch.stack([one.ruled(one.written, row) for one, row in zip(requests, logits, strict=True)])
    tokens, samplers = scores.argmax(1), defaultdict(list)
    for row, request in enumerate(requests):
        if (how := request.how).temperature:
            samplers[how.temperature, how.top_k, how.top_p].append(row)
    for rows in samplers.values():
        for start in range(0, len(rows), _SAMPLED_AT_ONCE):
            some = [requests[row] for row in rows[start : start + _SAMPLED_AT_ONCE]]
            seeds, numbers, places = zip(*((one.how.seed, one.number, len(one.written)) for one in some), strict=True)
            chances = keys.uniform(np.array(seeds, np.uint64), keys.SAMPLING, numbers, places)
            index = torch.tensor(rows[start : start + _SAMPLED_AT_ONCE], device=scores.device)
            tokens[index] = sample(scores[index], scores.new_tensor(chances), some[0].how)
    chosen = zip(requests, tokens.tolist(), strict=True)
    for request, token, logprob in [
        (one, token, _logprob(one, token, logits, n)) for n, (one, token) in enumerate(chosen)
    ]:
        request.written.append(token)
        request.logprobs += [logprob] if logprob else []
        request.is_finished = request.is_done(request.written)


def _logprob(request: Request, token: int, logits: Tensor, row: int) -> Logprob | None:
    if request.top_logprobs is None:
        return None
    logprobs = logits[row].log_softmax(0)
    values, ids = logprobs.topk(min(request.top_logprobs, len(logprobs)))
    return Logprob(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def sample(scores: Tensor, chances: Tensor, how: Generation) -> Tensor:
    """For each row, the token at which the running sum of probabilities passes its chance."""
    ids = None
    if how.top_k:
        scores, ids = scores.topk(min(how.top_k, scores.shape[1]))
    shares = ((scores - scores.amax(1, keepdim=True)) / how.temperature).softmax(1)
    if ids is None and how.top_p < 1:
        # Sorting a whole vocabulary takes as long as a small model's pass, and is seldom needed.
        best, ids = shares.topk(min(_USUAL_NUCLEUS, shares.shape[1]))
        shares, ids = (best, ids) if best.sum(1).min() > how.top_p else shares.topk(shares.shape[1])
    sums = shares.cumsum(1)
    last = (sums < how.top_p).sum(1, keepdim=True).clamp(max=sums.shape[1] - 1)
    places = torch.minimum((sums <= chances[:, None] * sums.gather(1, last)).sum(1, keepdim=True), last)
    return (places if ids is None else ids.gather(1, places))[:, 0]


@dataclass
class _Beams:
    """One row's search. Both lists hold a score and tokens, best first. It follows stock `generate`'s rules."""

    request: Request
    width: int
    stops: Collection[int]
    config: Any
    running: list[tuple[float, list[int]]] = field(default_factory=lambda: [(0.0, [])])
    finished: list[tuple[float, list[int]]] = field(default_factory=list)

    def extend(self, logits: Tensor) -> list[int]:
        """Return the beam that each running one now continues; none once the search is over."""
        scores = logits.log_softmax(1)
        if self.request.rules:
            scores = torch.stack(
                [self.request.ruled(ids, row) for (_, ids), row in zip(self.running, scores, strict=True)]
            )
        totals = (scores + scores.new_tensor([score for score, _ in self.running])[:, None]).flatten()
        best = totals.topk(min(len(totals), self.width * (1 + len(self.stops))))
        length, parents = len(self.running[0][1]) + 1, []
        running: list[tuple[float, list[int]]] = []
        for rank, (score, place) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            parent, token = divmod(place, scores.shape[1])
            ids = [*self.running[parent][1], token]
            if token in self.stops or length == self.request.most:
                self.finished += [(self._per_token(score, length), ids)] * (rank < self.width)
            elif len(running) < self.width:
                running.append((score, ids))
                parents.append(parent)
        self.running, self.finished = running, sorted(self.finished, key=lambda beam: -beam[0])[: self.width]
        if running and self.request.watch and self.request.watch([]):
            self.finished, running = self.finished or running, []
        return parents if running and self._may_gain(length) else []

    def _per_token(self, score: float, length: int) -> float:
        return score / length ** (1.0 if self.config.length_penalty is None else self.config.length_penalty)

    def _may_gain(self, length: int) -> bool:
        if len(self.finished) < self.width:
            return True
        hoped = self._per_token(
            self.running[0][0], self.request.most if self.config.early_stopping == "never" else length
        )
        return self.config.early_stopping is not True and hoped > self.finished[-1][0]


def beam_search(
    steps: Steps, requests: Sequence[Request], stops: Collection[int], width: int, config: Any
) -> list[list[int]]:
    searches = [_Beams(request, width, stops, config) for request in requests]
    live = searches
    while True:
        sizes = [len(search.running) for search in live]
        going, parents, offset = [], [], 0
        for search, logits in zip(live, steps.logits.split(sizes), strict=True):
            if continued := search.extend(logits):
                going.append(search)
                parents += [offset + parent for parent in continued]
            offset += len(logits)
        if not going:
            return [search.finished[0][1] for search in searches]
        tokens = [ids[-1] for search in going for _, ids in search.running]
        moves = torch.tensor([parents, tokens], device=steps.logits.device)
        steps.advance(*moves, same_sources=sizes == [len(search.running) for search in going])
        live = going
