"""A saved classifier or regressor."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Execution, Generation
from snugfit.config.settings import parsed
from snugfit.config.values import share
from snugfit.data.examples import Examples, Texts, chunks, texts_of
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns, match_texts, plain_texts
from snugfit.data.store.literals import Literals, TokenRules
from snugfit.data.store.tokens import report_truncated, tokenize
from snugfit.data.table import CHUNK, Table
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.step_runner import StepRunner
from snugfit.inference.loading import InferenceBudget, load, refuse_writing, tuned_network
from snugfit.inference.predictor import Predictor
from snugfit.inference.runtimes import OnnxModel
from snugfit.metrics import Array
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import SCOPE, Head, Model, ModelSource
from snugfit.tasks.labels.classification import Classification
from snugfit.tasks.labels.objective import LabelObjective
from snugfit.tasks.labels.problem import LabelProblem
from snugfit.tasks.labels.scope import Scope, with_embeddings
from snugfit.tasks.labels.spec import ClassificationSpec, MultiLabelSpec, RegressionSpec, problem_of
from snugfit.tasks.labels.validation import row_blocks
from snugfit.tasks.labels.windows import ALL, TextWindows, in_windows
from snugfit.tasks.search.schema import holds_judgments
from snugfit.utils.messages import Counting

if TYPE_CHECKING:
    from snugfit.speedups.networks import Network

# The logit of a label that the model lacks.
_NEVER = -1e4


@dataclass(frozen=True)
class LogitsPredictor(Predictor):
    """All that does not depend on what its rows hold."""

    source: ModelSource
    schema: Schema
    problem: LabelProblem
    model: Model
    room: InferenceBudget
    scope: Scope | None

    def abstaining(self, min_precision: float) -> Predictor:
        if not isinstance(self.problem, Classification):
            return super().abstaining(min_precision)
        return replace(self, problem=self.problem.abstaining(parsed("min_precision", share, min_precision)))

    def with_threshold(self, min_score: float) -> Predictor:
        if not isinstance(self.problem, Classification):
            return super().with_threshold(min_score)
        return replace(self, problem=self.problem.with_threshold(parsed("min_score", share, min_score)))

    def predict_examples(
        self, schema: Schema, parts: Iterable[Examples], how: Generation | None = None
    ) -> Iterator[dict[str, Any]]:
        return self._predict((examples.texts for examples in parts), how)

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        """With `keeps`, the answers come too. The `schema` may have further labels, which the model never gives."""
        refuse_writing(self.schema.task, how)
        seen: deque[Array] = deque()

        def texts() -> Iterator[Texts]:
            for examples in parts:
                for rows in row_blocks(np.arange(len(examples.texts)), len(self.problem.labels)):
                    seen.append(examples.targets[rows])
                yield examples.texts

        unknown = len(schema.labels) - len(self.problem.labels)
        problem = self.problem.with_labels(schema.labels) if unknown else self.problem

        def reduced(outputs: Sequence[Array]) -> tuple[Array, ...]:
            targets, logits = seen.popleft(), np.pad(outputs[0], ((0, 0), (0, unknown)), constant_values=_NEVER)
            return *problem.reduce(logits, targets), *((logits, targets) if keeps else ())

        found = map(reduced, replace(self, scope=None)._outputs(texts()))
        outputs, targets, *kept = map(np.concatenate, zip(*found, strict=True))
        return problem.assess(outputs, targets, what), problem.spelt(*kept) if keeps else None

    def logits(self, parts: Iterable[Texts]) -> Iterator[Array]:
        return (outputs[0] for outputs in replace(self, scope=None)._outputs(parts))

    def _predict(self, parts: Iterable[Texts], how: Generation | None) -> Iterator[dict[str, Any]]:
        refuse_writing(self.schema.task, how)
        return chain.from_iterable(map(self._decode, self._outputs(parts)))

    def _decode(self, outputs: Sequence[Array]) -> list[dict[str, Any]]:
        predictions = self.problem.decode(outputs[0])
        if self.scope:
            for prediction, score in zip(predictions, self.scope.scores(outputs[1]).tolist(), strict=True):
                prediction["out_of_scope"] = score
        return predictions

    @abstractmethod
    def _outputs(self, parts: Iterable[Texts]) -> Iterator[Sequence[Array]]:
        """Blocks of logits, as `row_blocks` cuts each part, with their embeddings if there is a scope."""


@dataclass(frozen=True)
class LabelPredictor(LogitsPredictor):
    max_length: int
    keep: str
    literals: Literals
    network: Network

    @classmethod
    def load(
        cls,
        source: ModelSource,
        stored: dict[str, Any],
        rules: TokenRules,
        execution: Execution,
        base: int | None,
        process_group: ProcessGroup,
    ) -> LabelPredictor:
        schema = Schema.from_json(stored["schema"]) if stored else schema_of(source.config)
        max_length = stored.get("max_length") or source.max_length(None)
        model, room = load(source, Head.LABELS, stored, execution, base, process_group)
        network, room = tuned_network(source, model, Head.LABELS, room, max_length)
        problem = problem_of(schema, stored.get("fitted"))
        keep, literals = stored.get("keep", "head"), literals_for(source, rules)
        scope = Scope.read(source.folder) if SCOPE in stored.get("files", ()) else None
        return cls(source, schema, problem, model, room, scope, max_length, keep, literals, network)

    @property
    def _may_be_reranker(self) -> bool:
        """Only a model that snugfit did not train has no text columns."""
        return len(self.schema.labels) == 1 and not self.schema.text_columns

    def ranking(self) -> Predictor:
        if not self._may_be_reranker:
            return super().ranking()
        return resolve_name("snugfit.tasks.search.predictor:RerankingPredictor").of(self)

    def suited_to(self, table: Table) -> Predictor:
        return self.ranking() if self._may_be_reranker and holds_judgments(table) else self

    def predict_texts(
        self, inputs: Sequence[Any], how: Generation | None, watch: Any = None
    ) -> Iterator[dict[str, Any]]:
        texts = plain_texts(inputs, self.schema)
        return self._predict((texts[start : start + CHUNK] for start in range(0, len(texts), CHUNK)), how)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        escaped = self.literals.escape_rows(plain_texts(inputs, self.schema))
        return 0 if self.keep == ALL else tokenize(self.source.tokenizer, escaped, self.max_length)[1]

    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        """A table's rows, for `predict_examples`."""
        names = match_texts(table, self.schema, text)
        return self.schema, (Examples(texts_of(rows, names), np.empty(0)) for rows in chunks(table))

    def _outputs(self, parts: Iterable[Texts]) -> Iterator[Sequence[Array]]:
        counting, truncated = Counting("Read"), 0
        for texts in parts:
            escaped, owners = self.literals.escape_rows(texts), None
            if self.keep == ALL:
                tokens, owners = in_windows(self.source.tokenizer, escaped, self.max_length)
            else:
                tokens, cut_short = tokenize(self.source.tokenizer, escaped, self.max_length, self.keep)
                truncated += cut_short
            objective = LabelObjective(self.model, self.network, self.room.memory.cost, self.problem, tokens)
            windows = TextWindows(owners)
            for rows in row_blocks(np.arange(len(texts)), len(self.problem.labels)):
                with self.room.running(objective, objective.cost.of_longest(objective.lengths)) as step_runner:
                    outputs = windows.means(partial(self._run, step_runner, objective), rows)
                yield outputs
            counting.add(len(texts))
        report_truncated(truncated, counting.rows, self.max_length)

    def _run(self, step_runner: StepRunner, objective: LabelObjective, rows: Rows) -> Sequence[Array]:
        if not isinstance(self.model, OnnxModel):
            return with_embeddings(step_runner, rows) if self.scope else step_runner.outputs(rows)[1:]
        tokens, lengths = objective.tokens, objective.lengths[rows]
        found = step_runner.each(lengths, objective.cost, lambda part, _: self.model.logits(tokens.take(rows[part])))
        return [np.array(found)]


def literals_for(source: ModelSource, rules: TokenRules) -> Literals:
    """BART's and T5's classifiers fail on a batch whose rows differ in their number of end tokens."""
    if rules.lets_through and rules.data_version > 1 and source.config.is_encoder_decoder:
        return Literals([source.tokenizer.eos_token or ""])
    return rules.literals(source.tokenizer)


def schema_of(config: Any) -> Schema:
    """For a model that snugfit did not train. Files may give its labels by number, or in another case."""
    labels = tuple(str(config.id2label[place]) for place in range(config.num_labels))
    kinds = {
        spec.problem_class().problem_type: spec.name
        for spec in (ClassificationSpec(), MultiLabelSpec(), RegressionSpec())
    }
    task = kinds.get(config.problem_type, "regression" if len(labels) == 1 else "classification")
    spellings = {spelt: label for n, label in enumerate(labels) for spelt in (str(n), label.lower(), label.title())}
    return Schema(task, (), (), labels, {spelt: label for spelt, label in spellings.items() if spelt not in labels})
