"""Scoring a masked language model that ONNX Runtime runs."""

import numpy as np

from snugfit.batching import Rows
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.metrics import Array, log_softmax
from snugfit.tasks.language.generator import TextGenerator
from snugfit.tasks.language.objective import LanguageObjective


class OnnxGenerator(TextGenerator):
    def _measure_rows(self, step_runner: StepRunner, objective: LanguageObjective, rows: Rows) -> Array:
        def work(part: Rows, microbatch: MicrobatchConfig) -> Array:
            batch = self.problem.batch(objective.sequences.take(rows[part]), None)
            logits, targets = self.vocabulary.model.at_targets(batch), batch.targets.ids[batch.places]
            losses, owners = -log_softmax(logits)[np.arange(len(targets)), targets], np.arange(len(part))
            sums = [np.bincount(owners.repeat(batch.counts), some) for some in (losses, logits.argmax(1) == targets)]
            return np.stack([*sums, batch.counts], axis=1)

        return np.array(step_runner.each(objective.lengths[rows], objective.cost, work))
