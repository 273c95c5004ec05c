"""All that can be settled about a run before its weights are read."""

import heapq
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from snugfit import sharding
from snugfit.batching import BatchSampler, Rows, Shapes, buckets, share
from snugfit.config import Execution, Recipe
from snugfit.config.given import UserSettings
from snugfit.config.model_parallel import model_parallel
from snugfit.data.checks.findings import report
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import blocks
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.loop import Result
from snugfit.errors import BudgetError, ModelError, SettingsError, listing
from snugfit.kernels import cpu
from snugfit.kernels.verdicts import proven
from snugfit.metrics.extra import ExtraMetric, extra_metric
from snugfit.models.adapters import adapt
from snugfit.models.layers import stacks
from snugfit.models.pooling import PooledSource, is_mean_pooled
from snugfit.models.shape import Shape
from snugfit.models.source import Head, Model, ModelSource, output_layer
from snugfit.optim.optimizers import KINDS
from snugfit.planning.memory import MemoryFootprint, ModelMemory
from snugfit.planning.plan import Plan
from snugfit.planning.planner import MemoryPlan, Planner
from snugfit.planning.sharded import sharded
from snugfit.planning.timing import FORWARD_SHARE, estimate_step
from snugfit.runtime.device import Device
from snugfit.speedups import prefixes
from snugfit.speedups.families import Family, family_of
from snugfit.speedups.slicing import can_slice
from snugfit.tasks.registry import MINIMISE, metric_directions
from snugfit.tasks.task import MOST_HEAD_ROWS, Task
from snugfit.training import defaults
from snugfit.training.few_shot import FOLDS
from snugfit.training.splits import held_out_share
from snugfit.training.start import RunStart
from snugfit.training.validation import check_device

log = logging.getLogger(__name__)
# Each is compiled twice: to train and to evaluate.
_BUCKETS = 3
_STEPS_SHARED = 8
_DISK_BYTES_A_SECOND = 400e6
# In tokens times width squared. Past this, a layer's arithmetic outlasts its launches, and graphs only take memory.
_LAUNCH_BOUND = 1e10
# What importing them adds to a process on a CPU.
_PEFT_BYTES, _BITSANDBYTES_BYTES = 20 * 2**20, 60 * 2**20
# DoRA keeps each linear layer's output twice more.
_DORA_ACTIVATIONS = 2.5


@dataclass(frozen=True)
class RunSpec:
    """`recipe` has no choice left open. Once it `is_prepared`, any output layer has been fitted."""

    start: RunStart
    task: Task
    recipe: Recipe
    sampler: BatchSampler
    steps: int
    memory: ModelMemory
    budget: int
    extra_metric: ExtraMetric | None
    processes: int = 1
    is_prepared: bool = False
    cross_validated: Result | None = None
    teacher: dict[str, Any] | None = None

    @property
    def fits_head(self) -> bool:
        """Whether that is still to do. Stored weights have it, but not a few-shot run's scores."""
        has_weights = self.start.checkpoint or self.start.first_step
        return not self.is_prepared and bool(self.recipe.few_shot or (self.recipe.fit_head and not has_weights))

    @property
    def shard(self) -> str | None:
        return sharding.way_of(self.start.execution)

    @property
    def is_fixed(self) -> bool:
        """Whether even an eager pass has one of a few shapes. On CUDA only the graphs need them."""
        return _is_fixed(self.start.execution, self.device) and not _has_buckets(self.memory.family, self.device)

    @property
    def _graphs_up_to(self) -> float:
        execution, memory = self.start.execution, self.memory
        if self.device.kind != "cuda" or self.shard or execution.fixed_shapes is False or not self.task.has_programs:
            return 0
        # peft uploads added tokens' ids in each pass, which no graph can record. Its DoRA pass has not been recorded.
        if self.recipe.lora and (self.added_tokens or self.recipe.lora_variant == "dora"):
            return 0
        if execution.fixed_shapes:
            return math.inf
        is_recent = not self.device.present or torch.cuda.get_device_capability(self.device.torch)[0] >= 8
        # A graph has one shape, so it computes a shared prefix for each row.
        pays = _has_buckets(memory.family, self.device) and not memory.cost.in_training.shared
        return (_LAUNCH_BOUND if is_recent else _LAUNCH_BOUND / 5) / memory.shape.width**2 if pays else 0

    def shapes(self, microbatch: MicrobatchConfig) -> Shapes:
        """A share by cost may have more rows than the mean, and then takes a second micro-batch."""
        first, *others = self.task.lengths.T
        lengths = (buckets(first, _BUCKETS), *(buckets(other, 1) for other in others))
        return Shapes(
            lengths, self.source.positions or 2**31, microbatch.tokens, -(-self.sampler.batch_size // self.sharers)
        )

    @property
    def sharers(self) -> int:
        """The processes among which a step's rows are shared."""
        return 1 if self.shard == "tensor" else self.processes

    @property
    def splits(self) -> DatasetSplits:
        return self.task.splits

    @property
    def source(self) -> ModelSource:
        return self.task.source

    @property
    def device(self) -> Device:
        return self.memory.device

    @property
    def added_tokens(self) -> range:
        return _added_tokens(self.task)

    @property
    def slices(self) -> bool:
        return self.memory.table < self.memory.shape.table

    def planner(self) -> Planner:
        cost, lengths, sampler = self.memory.cost.in_training, self.task.lengths, self.sampler
        most = np.max([block.max(0) for block in blocks(lengths, sampler.rows)], axis=0)
        limited = slice(1 if self.memory.shape.has_source else None)
        sampled = 0 if self.memory.shape.has_source else self.recipe.max_target_length or 0
        if self.recipe.max_length:
            most[limited] = np.minimum(most[limited], self.recipe.max_length + sampled)
        longest = cost.of(most[None])
        steps = (np.minimum(lengths[sampler.at(n)], most) for n in range(min(sampler.steps_per_epoch, 200)))
        heaviest = heapq.nlargest(_STEPS_SHARED, steps, key=cost.of)
        written = self.task.writing_cost(self.memory)

        def footprint(microbatch: MicrobatchConfig) -> MemoryFootprint:
            offload = microbatch.offload and not (self.shard or self.device.kind == "xla")
            whole = self.memory.training(self.recipe, replace(microbatch, offload=offload), longest, written)
            if not self.shard:
                return whole
            return sharded(whole, self.memory, self.shard, self.processes, bool(self.start.execution.offload))

        # A share is at most one row over the mean. A sharded run, where memory is short, looks at real shares.
        largest = min(step_cost := self.task.work_factor * cost.of(heaviest[0]), step_cost / self.sharers + longest)
        if self.shard:
            largest = max(
                cost.of(step[own]) for step in heaviest for own in share(step, cost, self.sharers) if len(own)
            )
        gains, graphs = self.memory.gains_from_size, self._graphs_up_to
        planner = Planner(footprint, largest, self.device, self.budget, gains_from_size=gains, graphs_up_to=graphs)
        return replace(planner, gains_from_whole=self.task.couples_rows and self.processes == 1, shared=cost.shared)

    def memory_plan(self) -> MemoryPlan:
        return self.start.choose_memory_plan(self.planner())

    def require_memory_plan(self) -> MemoryPlan:
        memory_plan = self.memory_plan()
        if not memory_plan.fits:
            raise self.refusal(memory_plan)
        return memory_plan

    def refusal(self, memory_plan: MemoryPlan) -> BudgetError:
        recipe, longest = self.recipe, int(self.task.lengths[:, : 1 if self.memory.shape.has_source else None].max())
        others = {
            f"--max-length {length}": replace(self, recipe=replace(recipe, max_length=length))
            for length in (2048, 512, 256, 128, 64, 32)
            if length < longest and recipe.max_length
        }
        for name, kind in KINDS.items():
            memory = self.memory if kind.element_wise else replace(self.memory, table=self.memory.shape.table)
            memory = replace(
                memory, base=memory.base + _BITSANDBYTES_BYTES * (name == "adamw-8bit" and self.device.is_cpu)
            )
            changed = replace(recipe, optimizer=name)
            changed = replace(changed, galore_rank=defaults.galore_rank(changed, memory.shape.width))
            if not (recipe.lora and name == "galore") and (not self.shard or name in sharding.OPTIMIZERS):
                others[f"--optimizer {name}"] = replace(self, recipe=changed, memory=memory)
        others |= {} if self.shard == "tensor" else self._with_lora()
        return memory_plan.refusal(
            "Training", [(change, run_spec.memory_plan()) for change, run_spec in others.items()]
        )

    def _with_lora(self) -> dict[str, "RunSpec"]:
        recipe = replace(self.recipe, lora=True, optimizer=self.recipe.optimizer.replace("galore", "adamw"))
        skeleton = self.source.skeleton(self.task.head, len(self.splits.schema.labels))
        try:
            adapt(skeleton, self.task.head, recipe, added=self.added_tokens)
        except SettingsError:
            return {}
        shape = Shape.of(skeleton, self.task.head)
        usual = defaults.base_precision(
            replace(recipe, precision=self.start.recipe.precision), self.source, self.device, bool(self.shard)
        )
        base = self.memory.base + _PEFT_BYTES * (self.device.is_cpu and not self.recipe.lora)
        return {
            "--lora" + f" --base-precision {storage}" * (storage != usual): replace(
                self,
                recipe=recipe,
                memory=replace(self.memory, shape=shape, table=shape.table, base=base, storage=storage),
            )
            for storage in dict.fromkeys(
                [usual, "bf16" if usual == "fp32" else usual, *["4bit"] * (self.device.kind == "cuda")]
            )
            if storage == usual or not self.shard
        }

    @property
    def step_tokens(self) -> float:
        return sum(block.sum() for block in blocks(self.task.lengths, self.sampler.rows)) / self.sampler.steps_per_epoch

    def plan(
        self, memory_plan: MemoryPlan, per_token: float, per_update: float, *, measured: bool, spent: float
    ) -> Plan:
        """`spent` is the time that setting up takes."""
        shape = self.memory.shape
        steps = self.steps - (self.start.checkpoint.state.step if self.start.checkpoint else self.start.first_step)
        every = self.recipe.eval_every or self.sampler.steps_per_epoch
        evaluations = -(-steps // every) if len(self.task.eval_rows) else 0
        # A run times two micro-batches before its first step.
        trained = steps * self.task.work_factor * self.step_tokens / self.processes + 2 * min(
            self.step_tokens, memory_plan.microbatches[0].tokens
        )
        forward = 1 / (1 / FORWARD_SHARE + memory_plan.microbatches[0].recompute - 0.6 * self.recipe.lora)
        read, updates = self.task.read_tokens(evaluations), steps
        if self.task.couples_rows and (self.processes > 1 or self.step_tokens > memory_plan.microbatches[0].tokens):
            read += steps * self.step_tokens  # The first of two passes.
        if self.fits_head:
            epoch = self.step_tokens * self.sampler.steps_per_epoch
            read += epoch * min(1, MOST_HEAD_ROWS / len(self.sampler.rows))
            if self.recipe.few_shot:  # Together the folds score every row, and train for one run fewer than FOLDS.
                read, trained, updates = read + epoch, FOLDS * trained, FOLDS * updates
        written = 4 * shape.weights + max(0, evaluations - 1) * memory_plan.footprint.gradients
        passes = per_token * (trained + forward * read / (1 if self.shard in ("tensor", "zero3") else self.processes))
        seconds = spent + passes + updates * per_update + written / _DISK_BYTES_A_SECOND
        return Plan.of(memory_plan, shape, steps, float(seconds), measured, self.processes, self.shard)

    def estimated_pace(self, memory_plan: MemoryPlan) -> tuple[float, float]:
        return estimate_step(self.memory.shape, self.device, memory_plan.microbatches[0], self.step_tokens)

    def elapsed(self) -> float:
        return time.monotonic() - self.start.began


def set_up(
    start: RunStart,
    splits: DatasetSplits,
    device: Device,
    model: str | None = None,
    process_group: ProcessGroup | None = None,
) -> RunSpec:
    """`model` stands in for the recipe's, in a later stage. Several processes shard a model that fits no other way."""
    process_group = process_group or ProcessGroup()
    check_device(start.recipe, device)
    if start.execution.shard is None and (mapped := model_parallel(process_group.size)):
        for way in mapped.ways:
            with suppress(SettingsError):
                cut = _set_up(_sharding(start, way), splits, device, model, process_group)
                log.info(f"Note: {mapped.note(way)}")
                return cut
        log.info(f"Note: {mapped.note(None)}")
    run_spec = _set_up(start, splits, device, model, process_group)
    if process_group.size > 1 and start.execution.shard is None and not run_spec.memory_plan().fits:
        with suppress(SettingsError):
            cut = _set_up(_sharding(start, "fsdp"), splits, device, model, process_group)
            return cut if cut.memory_plan().least < run_spec.memory_plan().least else run_spec
    return run_spec


def _sharding(start: RunStart, way: str) -> RunStart:
    return replace(start, execution=replace(start.execution, shard=way))


def checked_task(given: UserSettings, splits: DatasetSplits) -> Task:
    """After every check of `set_up` that does not depend on the machine."""
    start = replace(RunStart.fresh(given), execution=Execution(speedups=False))
    return _set_up(start, splits, Device("cpu"), None, ProcessGroup()).task


def _set_up(
    start: RunStart, splits: DatasetSplits, device: Device, model: str | None, process_group: ProcessGroup
) -> RunSpec:
    schema, spec, recipe = splits.schema, splits.schema.spec, start.recipe
    if recipe.time and (recipe.epochs or recipe.max_steps) and not start.previous:
        raise SettingsError(
            "--time sets the number of steps itself. Leave out --epochs and --max-steps, or use --stop-after in "
            "place of --time."
        )
    extra = extra_metric(recipe.metric, start.own_metric, schema, recipe)
    name = recipe.model or defaults.model_for(splits, device, recipe)
    source = ModelSource.open(model or start.pinned(name)).under(recipe.data_version)
    source.require(Head(spec.auto_class), schema.task)
    source, recipe = spec.task_class().configure(source, splits, recipe)
    head = source.head_for(spec)
    if recipe.model and not start.previous:
        defaults.check_language(splits, source)
    recipe = replace(recipe, few_shot=splits.is_few_shot, fit_head=defaults.fit_head(recipe, splits, source))
    source = _for_fitted_head(source, head, recipe, len(schema.labels)) if recipe.fit_head else source
    skeleton = source.skeleton(head, len(schema.labels))
    layers = max(map(len, stacks(skeleton)), default=0)
    recipe = replace(recipe, freeze=defaults.frozen_layers(recipe, spec, layers))
    adapt(skeleton, head, recipe)
    shape = Shape.of(skeleton, head)
    is_sharded = bool(sharding.way_of(start.execution))
    recipe = replace(
        recipe,
        model=name,
        base_precision=recipe.base_precision or defaults.base_precision(recipe, source, device, is_sharded),
        eval_size=_eval_size(recipe, splits),
        task=schema.task,
        text=schema.text_columns,
        label=schema.label_columns or None,
        lr=recipe.lr or defaults.learning_rate(recipe, shape, source, schema),
        head_factor=defaults.head_factor(recipe, shape, schema),
        galore_rank=defaults.galore_rank(recipe, shape.width),
        precision=recipe.precision if start.previous else defaults.precision(recipe, source, device),
    )
    task = spec.task_class()(splits, source, recipe)
    if _is_fixed(start.execution, device) and not task.has_programs:
        raise SettingsError(
            f"{schema.task}{' with --teacher' * bool(recipe.teacher)} cannot train in fixed shapes. Leave out "
            "--fixed-shapes, and use a --device other than xla."
        )
    task.use_loss(start.own_loss)
    if process_group.leads:
        _use_other_models(task, start, device)
    recipe = replace(
        defaults.with_length(task.recipe, len(task.train_rows), spec.batch_size, spec.has_new_head, spec.epochs),
        metric=_metric(recipe, task, extra),
    )
    census = task.census()
    _check_tokens(source, census, shape)
    if added := _added_tokens(task):
        skeleton = source.skeleton(head, len(schema.labels))
        adapt(skeleton, head, recipe, added=added)
        shape = Shape.of(skeleton, head)
    report(task.findings())
    is_stock = _needs_stock_path(start.execution, skeleton, head, recipe, device, process_group)
    speedups = start.execution.speedups and not is_stock
    sliced = (int(np.count_nonzero(census)) + 2) * shape.table_width
    # A language model meets every id when it generates or is masked.
    slices = speedups and not head.has_vocabulary and KINDS[recipe.optimizer].element_wise
    slices = slices and shape.table > 0 and can_slice(skeleton)
    slices &= not str(start.execution.shard).startswith("zero")
    if start.checkpoint and start.previous:
        slices = "row slicing" in start.previous.speedups  # The checkpoint has that shape.
        if slices and str(start.execution.shard).startswith("zero"):
            raise SettingsError(
                "ZeRO cannot resume this run, whose checkpoint holds only the embedding rows that its data uses. "
                "Give --shard fsdp."
            )
    sampler = BatchSampler(task.train_rows, recipe.batch_size or 0, recipe.seed, task.row_ids)
    family = family_of(skeleton, head) if speedups and not _began_padded(start) else None
    began_with = tuple(start.previous.speedups) if start.checkpoint and start.previous else None
    shares = began_with is None or prefixes.NAME in began_with
    # The trials' process has to end first, or its memory would count as another program's.
    kernels = proven(device, str(recipe.precision)) if family else None
    if family and device.is_cpu and (kernels := _cpu_kernels(start, shape)) and kernels.products.half:
        recipe = replace(recipe, precision="bf16")
    if device.present:
        device.release()
    memory = ModelMemory(
        shape=shape,
        family=family,
        table=min(sliced, shape.table) if slices else shape.table,
        device=device,
        precision="fp32" if device.is_cpu and kernels else str(recipe.precision),
        base=device.used() if device.present else 0,
        stored_as=source.stored_as,
        storage=task.storage,
        chunked=speedups,
        correction=_DORA_ACTIVATIONS if family and recipe.lora_variant == "dora" else 1,
        kernels=kernels,
        scoring=task.scoring_bytes(),
        speedups=speedups,
        began_with=began_with,
        packs=not _began_padded(start),
        shares=shares,
        prefix=task.common_prefix() if shares and not _is_fixed(start.execution, device) else 0,
    )
    memory = replace(memory, inputs=task.input_bytes(memory))
    budget = start.execution.memory or device.default_budget(process_group.local_size)
    return RunSpec(
        start,
        task,
        recipe,
        sampler,
        defaults.total_steps(recipe, sampler),
        memory,
        budget,
        extra,
        process_group.size,
    )


def _use_other_models(task: Task, start: RunStart, device: Device) -> None:
    """Only the leader asks a teacher or a reward."""
    task.use_rewards(start.own_rewards, replace(start.execution, device=device.name, micro_tokens=None))
    if task.recipe.teacher:
        task.check_teacher()


def _eval_size(recipe: Recipe, splits: DatasetSplits) -> float | None:
    if recipe.fold or recipe.few_shot:
        return recipe.eval_size
    return held_out_share(recipe, None if splits.data.drawn else splits.data.training)


def _for_fitted_head(source: ModelSource, head: Head, recipe: Recipe, labels: int) -> ModelSource:
    """An adapter must fit the base model as it is published, so LoRA gets no pooling layer."""
    if output_layer(source.skeleton(head, labels)).bias is None:
        option = "--few-shot" if recipe.few_shot else "--fit-head"
        raise SettingsError(f"{option} needs an encoder, and {source.name} is not one. Leave out {option}.")
    pools = not (recipe.lora or source.adapter) and is_mean_pooled(source.pinned)
    return PooledSource.of(source) if pools else source


def _began_padded(start: RunStart) -> bool:
    """In a release with no padding-free path for its architecture. It goes on that way, to the same bits."""
    previous = start.previous if start.checkpoint else None
    return bool(previous and previous.execution.speedups and not {"packing", "fixed shapes"} & {*previous.speedups})


def _cpu_kernels(start: RunStart, shape: Shape) -> cpu.CpuKernels | None:
    """A run that began without them goes on without them, to the same bits."""
    if start.previous and cpu.NAME not in start.previous.speedups:
        return None
    usual = "bf16" if cpu.gains_from_bf16() else "fp32"
    return cpu.cpu_kernels(shape.width, start.recipe.precision or usual)


def _added_tokens(task: Task) -> range:
    """Those to train. Some published tokenizers have a few beyond their embedding that no text uses."""
    added = task.source.added_tokens
    return added if added and task.census()[added.start :].any() else range(0)


def _is_fixed(execution: Execution, device: Device) -> bool:
    return device.kind == "xla" or bool(execution.fixed_shapes)


def _needs_stock_path(
    execution: Execution, skeleton: Model, head: Head, recipe: Recipe, device: Device, process_group: ProcessGroup
) -> bool:
    """With fixed shapes off CUDA the padding-free path can only train, so the plan is that of the stock model."""
    is_sharded, is_fixed = bool(sharding.way_of(execution)), _is_fixed(execution, device)
    if is_sharded and is_fixed:
        raise SettingsError("A sharded model cannot run on XLA or with --fixed-shapes. Give --shard none.")
    if device.kind == "xla" and execution.offload:
        raise SettingsError("On XLA the optimizer state cannot be offloaded. Leave out --offload.")
    if is_sharded and head.reads_media:
        raise SettingsError(f"{recipe.task} cannot be sharded. Give --shard none, and --lora to save memory.")
    if is_sharded and recipe.lora_variant == "dora":
        raise SettingsError("DoRA reads whole weight matrices, so it cannot be sharded. Give --shard none.")
    if is_sharded:
        sharding.check(skeleton, recipe, str(execution.shard), process_group.size)
    return is_fixed and not _has_buckets(family_of(skeleton, head), device)


def _has_buckets(family: Family | None, device: Device) -> bool:
    """Whether CUDA graphs can record the padding-free path."""
    return device.kind == "cuda" and family is not None and family.has_own_layers


def _metric(recipe: Recipe, task: Task, extra: ExtraMetric | None) -> str:
    known = (*task.metric_names, *task.splits.schema.spec.extra_metrics)
    if (
        extra
        and extra.function
        and extra.name in (*known, *(name for name, way in metric_directions().items() if way == MINIMISE))
    ):
        raise SettingsError(f"snugfit has a built-in metric named {extra.name!r}. Give your function another name.")
    if not extra and recipe.metric not in (None, *known):
        raise SettingsError(
            f"{recipe.task} has no metric {recipe.metric!r}. Give one of {listing(known, 14)}, or your own function "
            "as FILE.py:NAME. A function must be given again on each resume."
        )
    if not len(task.eval_rows):
        if recipe.patience or recipe.eval_every:
            raise SettingsError("--patience and --eval-every need validation rows. Give --eval, or raise --eval-size.")
        if recipe.eval_size != 0 and not recipe.few_shot:
            log.warning("There are too few rows for a validation split, so the model is not evaluated.")
    return recipe.metric or known[0]


def _check_tokens(source: ModelSource, census: Rows, shape: Shape) -> None:
    if len(census) > shape.table // shape.table_width:
        raise ModelError(
            f"The tokenizer of {source.name} has tokens that the model has no embeddings for. Call "
            "resize_token_embeddings, and save the model and the tokenizer in one folder."
        )
