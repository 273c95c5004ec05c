"""All that can be settled about a run before its weights are read."""

import logging
import time
from dataclasses import dataclass, replace

import numpy as np

from snugfit.api import defaults
from snugfit.api.corpus import Corpus
from snugfit.api.start import Start
from snugfit.batching import Order
from snugfit.config import Recipe
from snugfit.data.tokens import Tokens, report_truncated, tokenize
from snugfit.errors import BudgetError, ModelError, SettingsError, listing
from snugfit.models.shape import Shape
from snugfit.models.source import ModelSource
from snugfit.optim.optimizers import KINDS
from snugfit.planning.memory import ModelMemory
from snugfit.planning.plan import Plan
from snugfit.planning.planner import Fit, Planner
from snugfit.planning.timing import FORWARD_SHARE
from snugfit.runtime.device import Device
from snugfit.speedups.families import family_of
from snugfit.speedups.slicing import can_slice

log = logging.getLogger(__name__)
_DISK_BYTES_A_SECOND = 400e6


@dataclass(frozen=True)
class Setup:
    """`recipe` has no choice left open."""

    start: Start
    corpus: Corpus
    recipe: Recipe
    source: ModelSource
    tokens: Tokens
    order: Order
    steps: int
    memory: ModelMemory
    budget: int

    @property
    def device(self) -> Device:
        return self.memory.device

    @property
    def slices(self) -> bool:
        return self.memory.table < self.memory.shape.table

    def planner(self) -> Planner:
        cost, lengths = self.memory.cost, np.minimum(self.tokens.lengths, self.recipe.max_length or 0)[:, None]
        longest = cost.of(lengths[self.order.rows].max(0, keepdims=True))
        step_cost = max(cost.of(lengths[self.order.at(n)]) for n in range(min(self.order.steps_per_epoch, 200)))
        return Planner(
            lambda rung: self.memory.training(self.recipe.optimizer, rung, longest), step_cost, self.device, self.budget
        )

    def fit(self) -> Fit:
        return self.start.choose_fit(self.planner())

    def require_fit(self) -> Fit:
        fit = self.fit()
        if not fit.fits:
            raise self.refusal(fit)
        return fit

    def refusal(self, fit: Fit) -> BudgetError:
        longest = int(self.tokens.lengths.max())
        others = {
            f"--max-length {length}": replace(self, recipe=replace(self.recipe, max_length=length))
            for length in (2048, 512, 256, 128, 64, 32)
            if length < longest
        }
        for name, kind in KINDS.items():
            memory = self.memory if kind.element_wise else replace(self.memory, table=self.memory.shape.table)
            others[f"--optimizer {name}"] = replace(self, recipe=replace(self.recipe, optimizer=name), memory=memory)
        return fit.refusal("Training", [(change, setup.fit()) for change, setup in others.items()])

    def plan(self, fit: Fit, per_token: float, per_update: float, *, measured: bool, spent: float) -> Plan:
        """`spent` is the time that setting up takes."""
        corpus, lengths = self.corpus, self.tokens.lengths
        steps = self.steps - (self.start.checkpoint.state.step if self.start.checkpoint else self.start.first_step)
        every = self.recipe.eval_every or self.order.steps_per_epoch
        evaluations = -(-steps // every) if len(corpus.eval_rows) else 0
        step_tokens = lengths[self.order.rows].sum() / self.order.steps_per_epoch
        # A run times two micro-batches before its first step.
        trained = steps * step_tokens + 2 * min(step_tokens, fit.rungs[0].tokens)
        read = evaluations * lengths[corpus.eval_rows].sum() + corpus.test_size * lengths.mean()
        forward = FORWARD_SHARE * (3 / 4 if fit.rungs[0].recompute else 1)
        written = 4 * self.memory.shape.weights + max(0, evaluations - 1) * fit.footprint.weights
        seconds = spent + per_token * (trained + forward * read) + steps * per_update + written / _DISK_BYTES_A_SECOND
        return Plan.of(fit, steps, float(seconds), measured)

    def elapsed(self) -> float:
        return time.monotonic() - self.start.began


def set_up(start: Start, corpus: Corpus, device: Device, model: str | None = None) -> Setup:
    """`model` stands in for the recipe's, in a later stage."""
    recipe = defaults.with_length(start.recipe, len(corpus.train_rows))
    name = recipe.model or defaults.model_for(device)
    source = ModelSource.open(model or name)
    skeleton = source.skeleton(len(corpus.schema.labels))
    shape, max_length = Shape.of(skeleton), source.max_length(recipe.max_length)
    recipe = replace(
        recipe,
        model=name,
        task=corpus.schema.task,
        text=corpus.schema.text_columns,
        label=corpus.schema.label_columns,
        lr=recipe.lr or defaults.learning_rate(shape),
        max_length=max_length,
        precision=recipe.precision or device.default_precision(overflows_fp16="t5" in source.config.model_type),
        metric=_metric(recipe, corpus),
    )
    corpus.task.prepare(corpus.examples.targets[corpus.train_rows], recipe)
    tokens, truncated = tokenize(source.tokenizer, corpus.examples.texts, max_length)
    _check_tokens(source, tokens, shape)
    report_truncated(truncated, len(tokens.lengths), max_length)
    sliced = (len(np.unique(tokens.ids)) + 2) * shape.table_width
    slices = start.execution.speedups and KINDS[recipe.optimizer].element_wise and can_slice(skeleton)
    if start.checkpoint and start.previous:
        slices = "row slicing" in start.previous.speedups  # The checkpoint has that shape.
    order = Order(corpus.train_rows, recipe.batch_size or 0, recipe.seed)
    if device.present:
        device.release()
    memory = ModelMemory(
        shape=shape,
        family=family_of(skeleton) if start.execution.speedups else None,
        table=min(sliced, shape.table) if slices else shape.table,
        device=device,
        precision=str(recipe.precision),
        base=device.used() if device.present else 0,
        stored_in_fp32=source.stored_in_fp32,
    )
    budget = start.execution.memory or device.default_budget()
    return Setup(start, corpus, recipe, source, tokens, order, defaults.total_steps(recipe, order), memory, budget)


def _metric(recipe: Recipe, corpus: Corpus) -> str:
    known = (*corpus.task.metric_names, "loss")
    if recipe.metric not in (None, *known):
        raise SettingsError(f"{corpus.schema.task} has no metric {recipe.metric!r}. Give one of {listing(known)}.")
    if not len(corpus.eval_rows):
        if recipe.patience or recipe.eval_every:
            raise SettingsError("--patience and --eval-every need evaluation rows. Give --eval, or raise --eval-size.")
        if recipe.eval_size:
            log.warning("There are too few rows to hold any out, so the model is not evaluated.")
    return recipe.metric or known[0]


def _check_tokens(source: ModelSource, tokens: Tokens, shape: Shape) -> None:
    if tokens.ids.max() >= shape.table // shape.table_width:
        raise ModelError(f"The tokenizer of {source.name} has tokens that its model lacks. Save the two together.")
    unknown = source.tokenizer.unk_token_id
    if unknown not in (None, source.tokenizer.pad_token_id) and (share := (tokens.ids == unknown).mean()) > 0.05:
        log.warning(
            f"{source.name} does not know {share:.0%} of the tokens in this text. "
            "For languages other than English, try --model FacebookAI/xlm-roberta-base."
        )
