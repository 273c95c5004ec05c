"""Choosing tokens: greedily, by sampling or by beam search. A row leaves the batch as soon as it is finished."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from snugfit.config import Generation
from snugfit.utils import rng as keys
from snugfit.utils.deferred import torch, transformers

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.generation.steps import Steps


@dataclass(frozen=True)
class Request:
    """`context` is what the decoder has read, and `most` how many tokens it may add. `number` keys its sample.

    `watch` is told the tokens so far after each one, and returns whether to stop. A beam search tells it none.
    """

    context: list[int]
    most: int
    number: int
    rules: Sequence[Any] = ()
    watch: Callable[[list[int]], bool] | None = None

    def is_done(self, written: list[int], stops: Collection[int]) -> bool:
        return bool(self.watch and self.watch(written)) or written[-1] in stops or len(written) >= self.most

    def ruled(self, written: list[int], scores: Tensor) -> Tensor:
        ids = torch.tensor([self.context + written], device=scores.device)
        for rule in self.rules:
            scores = rule(ids, scores[None])[0]
        return scores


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


def one_by_one(steps: Steps, requests: Sequence[Request], stops: Collection[int], how: Generation) -> list[list[int]]:
    """Each row's tokens, with its stop token if it reached one."""
    written: list[list[int]] = [[] for _ in requests]
    live = list(range(len(requests)))
    while True:
        scores = steps.logits
        if requests[0].rules:
            scores = torch.stack([requests[n].ruled(written[n], row) for n, row in zip(live, scores, strict=True)])
        if how.temperature:
            chances = keys.uniform(how.seed, keys.SAMPLING, [requests[n].number for n in live], len(written[live[0]]))
            tokens = torch.stack([_sample(row, float(p), how) for row, p in zip(scores, chances, strict=True)])
        else:
            tokens = scores.argmax(1)
        for row, token in zip(live, tokens.tolist(), strict=True):
            written[row].append(token)
        going = [n for n, row in enumerate(live) if not requests[row].is_done(written[row], stops)]
        if not going:
            return written
        parents = torch.tensor(going, device=tokens.device)
        steps.advance(parents if len(going) < len(live) else None, tokens[parents])
        live = [live[n] for n in going]


def _sample(scores: Tensor, chance: float, how: Generation) -> Tensor:
    """The token at which the running sum of probabilities passes `chance`."""
    ids = None
    if how.top_k or how.top_p < 1:
        scores, ids = scores.topk(min(how.top_k or len(scores), len(scores)))
    sums = ((scores - scores.max()) / how.temperature).softmax(0).cumsum(0)
    sums = sums[: int((sums < how.top_p).sum()) + 1]
    place = (sums <= chance * sums[-1]).sum().clamp(max=len(sums) - 1)
    return place if ids is None else ids[place]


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
