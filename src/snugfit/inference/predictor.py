"""A trained model, loaded to fit a budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from snugfit.config import Execution
from snugfit.data.examples import CHUNK, Texts, stream_examples
from snugfit.data.schema import Schema
from snugfit.data.table import Table
from snugfit.data.tokens import report_truncated, tokenize
from snugfit.engine.passes import Passes
from snugfit.metrics import Array
from snugfit.models.shape import Shape
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import Fit, fit_inference
from snugfit.runs import manifest
from snugfit.runtime import host
from snugfit.runtime.device import Device, changing_shapes
from snugfit.speedups.families import family_of
from snugfit.speedups.networks import Network, Packed, Padded
from snugfit.speedups.tuning import choose_network
from snugfit.tasks import TASKS, Task
from snugfit.tasks.text_job import TextJob

_PROBE = [("Rows of unequal length show whether padding leaks into a prediction.",), ("This one is short.",)]


@dataclass(frozen=True)
class Predictor:
    source: ModelSource
    schema: Schema
    max_length: int
    task: Task
    model: Model
    network: Network
    memory: ModelMemory
    execution: Execution

    @classmethod
    def load(cls, name: str, execution: Execution, base: int | None = None) -> "Predictor":
        """`base` is the memory that the process held before any model, if that was measured earlier."""
        source, device = ModelSource.open(name), Device.choose(execution.device)
        stored = manifest.read(Path(source.name)) or {}
        schema = Schema.from_json(stored["schema"]) if stored else _schema_of(source.config)
        max_length = stored.get("max_length") or source.max_length(None)
        precision = stored.get("precision") if stored.get("precision") == device.default_precision() else "fp32"
        skeleton = source.skeleton(len(schema.labels))
        shape, family = Shape.of(skeleton), family_of(skeleton) if execution.speedups else None
        base = device.used() if base is None else base
        memory = ModelMemory(shape, family, shape.table, device, str(precision), base, source.stored_in_fp32)
        execution = replace(execution, memory=execution.memory or device.default_budget())
        if not device.is_cpu and memory.inference(4 * max_length).peak > (execution.memory or 0):
            memory = replace(memory, table=0)
        _fit(memory, execution, 1)
        model = source.load_trained()
        _move(model, device, table_too=memory.table > 0)
        probe = tokenize(source.tokenizer, _PROBE, max_length)[0]
        network = choose_network(model, probe, device.torch, training=False) if family else Padded(model, device.torch)
        memory = memory if isinstance(network, Packed) else replace(memory, family=None)
        task = TASKS[schema.task](schema.labels, stored.get("fitted"))
        return cls(source, schema, max_length, task, model, network, memory, execution)

    def predict(self, parts: Iterator[Texts]) -> Iterator[list[dict[str, Any]]]:
        return map(self.task.decode, self._logits(parts))

    def evaluate(self, table: Table, schema: Schema) -> dict[str, float]:
        targets = []

        def texts() -> Iterator[Texts]:
            for examples in stream_examples(table, schema):
                targets.append(examples.targets)
                yield examples.texts

        logits = np.concatenate(list(self._logits(texts())))
        return self.task.scores(logits, np.concatenate(targets), table.name)

    def _logits(self, parts: Iterator[Texts]) -> Iterator[Array]:
        rows = truncated = 0
        for texts in parts:
            tokens, cut_short = tokenize(self.source.tokenizer, texts, self.max_length)
            rows, truncated = rows + len(texts), truncated + cut_short
            job = TextJob(self.model, self.network, self.memory.cost, self.task, tokens)
            fit = _fit(self.memory, self.execution, job.cost.of(job.lengths.max(0, keepdims=True)))
            passes = Passes(job, fit.device, self.memory.precision, fit.ladder(), fit.guard())
            with fit.device.capped(fit.budget), host.keeping_freed_memory(), changing_shapes(passes.precision):
                logits = passes.outputs(np.arange(len(texts)))[1]
            yield logits
        report_truncated(truncated, rows, self.max_length)


def in_parts(texts: Texts) -> Iterator[Texts]:
    return (texts[start : start + CHUNK] for start in range(0, len(texts), CHUNK))


def _fit(memory: ModelMemory, execution: Execution, longest: float) -> Fit:
    assert execution.memory
    fit = fit_inference(
        lambda cost: memory.inference(max(cost, longest)), memory.device, execution.memory, execution.micro_tokens
    )
    if not fit.fits:
        raise fit.refusal("Prediction")
    return fit


def _schema_of(config: Any) -> Schema:
    """For a model that snugfit did not train. Files may give its labels by number, or in another case."""
    labels = tuple(str(config.id2label[place]) for place in range(config.num_labels))
    kinds = {task.problem_type: name for name, task in TASKS.items()}
    task = kinds.get(config.problem_type, "regression" if len(labels) == 1 else "classification")
    spellings = {spelt: label for n, label in enumerate(labels) for spelt in (str(n), label.lower(), label.title())}
    return Schema(task, (), (), labels, {spelt: label for spelt, label in spellings.items() if spelt not in labels})


def _move(model: Model, device: Device, table_too: bool) -> None:
    table = model.get_input_embeddings()
    if not table_too:
        model.set_input_embeddings(nn.Identity())
        table.register_forward_pre_hook(lambda module, inputs: inputs[0].cpu())
        table.register_forward_hook(lambda module, inputs, output: output.to(device.torch))
    model.to(device.torch)
    model.set_input_embeddings(table)
