"""Writing and scoring by CTranslate2, which chooses the tokens itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Generation
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError
from snugfit.generation.search import Request
from snugfit.metrics import Array
from snugfit.tasks.language.generator import TextGenerator
from snugfit.tasks.language.objective import LanguageObjective


class CTranslateGenerator(TextGenerator):
    def _continue(
        self,
        prompts: Tokens,
        asked: Sequence[Request],
        how: Generation,
        measured: Sequences | None,
        microbatch: MicrobatchConfig,
    ) -> tuple[list[list[int]], Array]:
        model, rows = self.vocabulary.model, prompts.rows()
        stops, config = self.problem.stops(model), model.generation_config
        # A callback ends each row at its own limit. A beam search has none.
        most = (min if how.beams > 1 else max)(request.most for request in asked)
        with _callback(asked, how) as callback:
            options, spelt = self._options(how, stops) | {"callback": callback}, [*map(model.spelt, rows)]
            if self.memory.shape.has_source:
                first = config.forced_bos_token_id
                prefixes = None if first is None else [model.spelt([first])] * len(rows)
                lengths = {"max_decoding_length": most, "min_decoding_length": _least(config)}
                found = model.engine.translate_batch(spelt, prefixes, max_input_length=0, **lengths, **options)
                written = [[model.ids[token] for token in one.hypotheses[0]] for one in found]
            else:
                lengths = {"max_length": most, "min_length": config.min_new_tokens or 0}
                found = model.engine.generate_batch(spelt, include_prompt_in_result=False, **lengths, **options)
                written = [one.sequences_ids[0] for one in found]
        if config.forced_eos_token_id is not None:
            written = [ids[:-1] + stops[:1] if len(ids) == most else ids for ids in written]
        return [ids or stops[:1] for ids in written], self._sums(measured) if measured else np.empty((len(rows), 0))

    def _rules(self, context: int, most: int, stops: list[int]) -> list[Any]:
        """The engine takes them as options."""
        if self.extras.changes_scores or self.extras.top_logprobs is not None:
            raise SettingsError(
                "An export takes no penalties and gives no log probabilities. Serve the run that it was exported from."
            )
        return []

    def _options(self, how: Generation, stops: list[int]) -> dict[str, Any]:
        config = self.vocabulary.model.generation_config
        sampling = {"sampling_topk": how.top_k or 0, "sampling_topp": how.top_p}
        return {
            "beam_size": how.beams,
            "length_penalty": 1.0 if config.length_penalty is None else config.length_penalty,
            "repetition_penalty": config.repetition_penalty or 1.0,
            "no_repeat_ngram_size": config.no_repeat_ngram_size or 0,
            "end_token": stops,
            "return_end_token": True,
        } | (sampling | {"sampling_temperature": how.temperature} if how.temperature else {})

    def _measure_rows(self, step_runner: StepRunner, objective: LanguageObjective, rows: Rows) -> Array:
        found = step_runner.each(
            objective.lengths[rows], objective.cost, lambda part, _: self._sums(objective.sequences.take(rows[part]))
        )
        return np.array(found)

    def _sums(self, batch: Sequences) -> Array:
        """It gives the chance of each target and not its rank, so hits are unknown."""
        model, targets = self.vocabulary.model, batch.targets.rows()
        if batch.source:
            sides = [*map(model.spelt, batch.source.rows())], [model.spelt(ids[:-1]) for ids in targets]
            found = model.engine.score_batch(*sides, max_input_length=0)
        else:
            whole = [model.spelt([*ids, own[-1]]) for ids, own in zip(batch.inputs.rows(), targets, strict=True)]
            found = model.engine.score_batch(whole, max_input_length=0)
        losses = [-np.array(one.log_probs)[own != NO_TARGET].sum() for one, own in zip(found, targets, strict=True)]
        return np.stack([losses, np.full(len(losses), np.nan), batch.counts], axis=1)


def _least(config: Any) -> int:
    """`min_length` counts the token that the decoder starts from."""
    return config.min_new_tokens or max(0, (config.min_length or 0) - 1)


@contextmanager
def _callback(asked: Sequence[Request], how: Generation) -> Iterator[Callable[[Any], bool] | None]:
    rows = [(request, list[int]()) for request in asked]

    def hear(step: Any) -> bool:
        request, written = rows[step.batch_id]
        written.append(step.token_id)
        return request.is_done(written)

    try:
        yield hear if how.beams == 1 and (asked[0].watch or len({request.most for request in asked}) > 1) else None
    finally:
        # The engine's thread lets go of `hear` later. Were that the last hold on the engine, the process would abort.
        rows.clear()
