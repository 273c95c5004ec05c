"""A trained model, loaded to fit a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from snugfit.batching import Shapes
from snugfit.config import Execution
from snugfit.data.store.tokens import tokenize
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError
from snugfit.inference.exported import ExportMemory, ExportRunner
from snugfit.inference.runtimes import export_bytes, load_export
from snugfit.models.saved_source import SavedSource
from snugfit.models.shape import Shape
from snugfit.models.source import EXPORT, Head, Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan, fit_inference
from snugfit.runs import manifest
from snugfit.runtime import host
from snugfit.runtime.device import Device, changing_shapes
from snugfit.runtime.devices import choose_device
from snugfit.utils.deferred import nn

if TYPE_CHECKING:
    from snugfit.speedups.networks import Network


Running = Callable[[Objective, float, bool], AbstractContextManager[StepRunner]]
"""Takes an objective, the cost of its largest row, and whether the work is generation. Inside, the budget holds."""
# Writing reads every weight for each token, so it pays to have many rows at once. A decoder's answers are the longer.
_SEQ2SEQ_STRETCH, _DECODER_STRETCH = 8, 32
_MOST_FIXED_ROWS = 64
PROBE = [("Rows of unequal length show whether padding leaks into a prediction.",), ("This one is short.",)]


@dataclass(frozen=True)
class InferenceBudget:
    """The memory that a model has to work in."""

    memory: ModelMemory
    execution: Execution
    process_group: ProcessGroup = field(default_factory=ProcessGroup)

    def memory_plan(self, longest: float, writes: bool = False) -> MemoryPlan:
        memory, execution = self.memory, self.execution
        assert execution.memory
        memory_plan = fit_inference(
            lambda cost: memory.inference(max(cost, longest)),
            memory.device,
            execution.memory,
            execution.micro_tokens,
            (_SEQ2SEQ_STRETCH if memory.shape.has_source else _DECODER_STRETCH) if writes else 1,
        )
        if not memory_plan.fits:
            raise memory_plan.refusal("Prediction")
        return memory_plan

    @contextmanager
    def running(self, objective: Objective, longest: float, writes: bool = False) -> Iterator[StepRunner]:
        memory_plan = self.memory_plan(longest, writes)
        device, precision = memory_plan.device, self.memory.precision
        is_export = isinstance(self.memory, ExportMemory)
        with (
            device.current(),
            device.capped(memory_plan.budget),
            host.keeping_freed_memory(),
            nullcontext() if is_export else changing_shapes(precision, convolves=self.memory.convolves),
        ):
            yield (ExportRunner if is_export else StepRunner)(
                objective,
                device,
                precision,
                memory_plan.fallback(),
                memory_plan.watchdog(),
                process_group=self.process_group,
            )


def load(
    source: ModelSource,
    head: Head,
    stored: dict[str, Any],
    execution: Execution,
    base: int | None,
    process_group: ProcessGroup,
) -> tuple[Model, InferenceBudget]:
    """`stored` is the manifest. `base` is the memory that the process held before any model, if measured earlier."""
    if source.is_export:
        return _load_export(source, head, execution, process_group)
    return _load_weights(source, head, stored, execution, base, process_group)


def _load_weights(
    source: ModelSource, head: Head, stored: dict[str, Any], execution: Execution, base: int | None,
    process_group: ProcessGroup,
) -> tuple[Model, InferenceBudget]:  # fmt: skip
    from snugfit.kernels.cpu import cpu_kernels
    from snugfit.kernels.verdicts import proven
    from snugfit.models import quantized
    from snugfit.models.placing import move
    from snugfit.speedups.families import family_of

    device = choose_device(execution.device, process_group.local_rank, process_group.local_size)
    is_fixed = device.kind == "xla"
    if is_fixed and head.reads_media:
        raise SettingsError("A model for images or audio cannot run on XLA. Give --device cpu.")
    execution = replace(execution, speedups=execution.speedups and not is_fixed)
    precision = stored["precision"] if stored.get("precision") == device.default_precision() else "fp32"
    storage = stored.get("storage", "fp32")
    skeleton = source.skeleton(head, source.config.num_labels)
    shape, family = Shape.of(skeleton, head), family_of(skeleton, head) if execution.speedups else None
    kernels = proven(device, precision, tries=False) if family else None
    if family and device.is_cpu:
        kernels = cpu_kernels(shape.width, precision, builds=False)
    base = device.used() if base is None else base
    memory = ModelMemory(
        shape,
        family,
        shape.table,
        device,
        precision,
        base,
        source.stored_as,
        storage,
        execution.speedups,
        kernels=kernels,
        speedups=execution.speedups,
    )
    execution = replace(execution, memory=execution.memory or device.default_budget(process_group.local_size))
    is_tight = shape.table and memory.inference(4 * (stored.get("max_length") or source.max_length(None))).peak > (
        execution.memory or 0
    )
    if is_tight and not head.has_vocabulary and not (device.is_cpu or is_fixed):
        memory = replace(memory, table=0)
    if is_fixed:
        tokens = InferenceBudget(memory, execution).memory_plan(1).microbatches[0].tokens
        memory = replace(memory, shapes=Shapes(((), ()), source.positions or 2**31, tokens, _MOST_FIXED_ROWS))
    room = InferenceBudget(memory, execution, process_group)
    room.memory_plan(1)
    model = source.load_trained(head, storage)
    if storage != "fp32":
        quantized.narrow(model, storage, device.torch)
    if memory.table == shape.table:
        move(model, device.torch)
    else:
        _move_all_but_the_table(model, device)
    return model, room


def _load_export(
    source: ModelSource, head: Head, execution: Execution, process_group: ProcessGroup
) -> tuple[Model, InferenceBudget]:
    manifest.read(source.folder, EXPORT)
    if execution.device not in (None, "cpu"):
        raise SettingsError(
            "snugfit runs an exported model only on the CPU. Leave out --device, or give the run that it was "
            "exported from."
        )
    device, size = Device("cpu"), export_bytes(source.folder)
    if isinstance(source, SavedSource):
        shape = Shape.of_config(source.config, head, source.config.hidden_size)
    else:
        shape = Shape.of(source.skeleton(head, source.config.num_labels), head)
    # A runtime reads the file, and then lays the weights out in its own way.
    shape = replace(shape, weights=size // 2, table=0)
    memory = ExportMemory(shape, None, 0, device, "fp32", device.used(), None, chunked=False, speedups=False)
    room = InferenceBudget(
        memory,
        replace(execution, memory=execution.memory or device.default_budget(process_group.local_size), speedups=False),
        process_group,
    )
    room.memory_plan(1)
    return load_export(source, head), room


def tuned_network(
    source: ModelSource, model: Model, head: Head, room: InferenceBudget, max_length: int
) -> tuple[Network, InferenceBudget]:
    """For a model that is not generative. An export stands in for its own network."""
    return (model, room) if source.is_export else _tuned_network(source, model, head, room, max_length)


def _tuned_network(
    source: ModelSource, model: Model, head: Head, room: InferenceBudget, max_length: int
) -> tuple[Network, InferenceBudget]:
    from snugfit.speedups.fixed import Fixed
    from snugfit.speedups.networks import Padded
    from snugfit.speedups.tuning import choose_network

    if room.memory.shapes:
        return Fixed.of(model, room.memory.device, room.memory.cost), room
    device, probe = room.memory.device.torch, tokenize(source.tokenizer, PROBE, max_length)[0]
    network = (
        choose_network(model, probe, room.memory.target, head, training=False)
        if room.memory.family
        else Padded(model, device)
    )
    return network, replace(room, memory=room.memory.running(network))


def refuse_writing(task: str, option: object) -> None:
    if option:
        raise SettingsError(f"This is a {task} model, which does not generate text. Leave out the generation options.")


def _move_all_but_the_table(model: Model, device: Device) -> None:
    table = model.get_input_embeddings()
    model.set_input_embeddings(nn.Identity())
    table.register_forward_pre_hook(lambda module, inputs: inputs[0].cpu())
    table.register_forward_hook(lambda module, inputs, output: output.to(device.torch))
    model.to(device.torch)
    model.set_input_embeddings(table)
