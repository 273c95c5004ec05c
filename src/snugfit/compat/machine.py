"""The device, the processes and the memory plan under a script's Trainer."""

import logging
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from snugfit.batching import Cost
from snugfit.compat.arguments import device_name
from snugfit.compat.fixed import FixedPath
from snugfit.compat.layerwise import LayerwiseRunner, LayerwiseUpdater, in_one_pass
from snugfit.compat.objective import StepObjective, is_checkpointing
from snugfit.compat.optimizers import LAYERWISE, ScriptUpdater
from snugfit.compat.parallelism import way_to_shard
from snugfit.compat.paths import Path, inner_of
from snugfit.compat.unpadding import head_of
from snugfit.compat.xla import LazyScriptUpdater, copied_to_host, load_in_turn, move_in_place
from snugfit.config import Execution, Recipe
from snugfit.distributed import spawned
from snugfit.distributed.startup import joined
from snugfit.engine.fallback import MicrobatchConfig, OomFallback
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError
from snugfit.models.shape import Shape
from snugfit.optim.lazy import is_spelt_out
from snugfit.planning.memory import MemoryFootprint, ModelMemory
from snugfit.planning.planner import Planner, fit_inference
from snugfit.planning.sharded import sharded
from snugfit.runtime.device import Device, changing_shapes
from snugfit.runtime.devices import choose_device
from snugfit.runtime.offload import OffloadStore
from snugfit.runtime.watchdog import MemoryWatchdog
from snugfit.speedups.families import family_of
from snugfit.training.runner import holding
from snugfit.utils.messages import showing_messages

if TYPE_CHECKING:
    from snugfit.compat.sharded import ScriptSharding

log = logging.getLogger(__name__)
# The plan sees only the first step.
_LATER_STEPS = 1.25
_WHOLE = (
    "So the layer-wise optimizer updates all layers after the backward pass, to the same weights, with no clipping."
)
_NO_FP16 = {"cpu": "fp16 is slow on a CPU", "xla": "XLA has no fp16"}
# A script may load its model before it makes any of snugfit's objects.
load_in_turn()


def _compiles_shapes(device: Device) -> bool:
    return device.kind == "xla"


def _one_of(gpus: int) -> str:
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    is_script = hasattr(main, "__file__")
    script = ["-m", module, *sys.argv[1:]] if module else sys.argv
    command = shlex.join(["torchrun", "--nproc-per-node", str(gpus), *(script if is_script else ["script.py"])])
    return (
        f"This uses only one of the {gpus} GPUs. To use them all, with the same effective batch size, "
        f"{'' if is_script else 'save this code as script.py and '}run: {command}"
    )


class Machine:
    def __init__(self, args: Any, model: Any) -> None:
        self.args = args
        self.model = model
        self.process_group = joined()
        self.device = choose_device(device_name(args), self.process_group.local_rank, self.process_group.local_size)
        self.is_fixed = _compiles_shapes(self.device)
        self.updates_in_backward = False
        self.sharding: ScriptSharding | None = None
        self.budget = 0
        self._noted: set[str] = set()
        self._is_working = False
        with self.working():
            for note in args.notes:
                self.note(note)
            if args.n_gpu > 1:
                log.warning(_one_of(args.n_gpu))
            self.precision = self._precision()
            self._place()

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            log.info(f"Note: {text}")

    def _precision(self) -> str:
        is_t5 = "t5" in getattr(getattr(self.model, "config", None), "model_type", "")
        if self.args.fp16 and (self.device.kind in _NO_FP16 or is_t5):
            safe = self.device.default_precision(overflows_fp16=True)
            self.note(f"{_NO_FP16.get(self.device.kind, 'T5 overflows fp16')}, so this uses {safe}.")
            return safe
        return "fp16" if self.args.fp16 else "bf16" if self.args.bf16 else "fp32"

    def _place(self) -> None:
        if self.args.tf32 is not None:
            torch.set_float32_matmul_precision("high" if self.args.tf32 and self.device.kind == "cuda" else "highest")
        if spawned.threads() > 1:
            owners = self.process_group.gather((self.process_group.rank - self._thread, os.getpid(), id(self.model)))
            if len(set(owners)) < len(owners):
                raise SettingsError(
                    "Here torch_xla runs several cores as threads of one process, and they were given the same model. "
                    "Load it inside the spawned function."
                )
        if asked := way_to_shard(self.args, self.model, self.process_group.size, self.device.kind, self.note):
            from snugfit.compat.sharded import ScriptSharding

            self.sharding = ScriptSharding(self.model, *asked, self.device, self.process_group, self.budget)
            self.sharding.place()
        elif self.device.kind == "xla":
            move_in_place(self.model, self.device.torch)
        elif not getattr(inner_of(self.model), "is_quantized", False):
            self.model.to(self.device.torch)

    @property
    def _thread(self) -> int:
        return self.process_group.local_rank % spawned.threads()

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """For work that XLA would compile for one use, or cannot do. Inside, the model is a copy on the CPU."""
        if self.device.kind != "xla":
            yield
            return
        self.device.flush()
        before, self.device, self.precision = (self.device, self.precision), Device("cpu"), "fp32"
        try:
            with copied_to_host(self.model):
                yield
        finally:
            self.device, self.precision = before

    def shard(self, objective: StepObjective) -> None:
        if self.sharding:
            self.sharding.shard(objective.path, self.precision)

    def unshard(self) -> None:
        if self.sharding:
            self.sharding.unshard()

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, the leader can save the model and the optimizer's state alone."""
        self.unshard()
        return self.sharding.updater.state_gathered() if self.sharding and self.sharding.updater else nullcontext()

    def ready_weights(self) -> None:
        """Each process made its own new head, and small updates vanish in half precision."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        if not trained:
            raise SettingsError("The model has no trainable parameters. Set requires_grad on at least one.")
        if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in trained):
            self.note(
                "The weights are in half precision, where small updates are lost. They have been converted to fp32."
            )
            self.model.float()
        for weight in trained if self.device.is_cpu else ():
            weight.data = weight.data.clone()  # Off the mapped file, where it is not aligned.
        for weight in self.model.parameters() if self.process_group.size > 1 else ():
            if weight.is_floating_point():
                own = weight.detach().cpu() if weight.is_xla else weight.data
                self.process_group.sum([own if self.process_group.leads else own.zero_()])
                if weight.is_xla:
                    with torch.no_grad():
                        weight.copy_(own)
        self.device.flush()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Inside, the budget holds and notes are shown. Training enters it again to evaluate."""
        if self._is_working:
            yield
            return
        self.budget = Execution(memory=self.args.memory).memory or self.device.default_budget(
            self.process_group.local_size
        )
        with ExitStack() as stack:
            if not self._thread:
                self._show_messages(stack)
            stack.enter_context(holding(self.device, self.budget))
            if head_of(inner_of(self.model)) and not (self.args.bf16 or self.is_fixed):
                stack.enter_context(changing_shapes("fp32"))
            self._is_working = True
            stack.callback(setattr, self, "_is_working", False)
            yield

    def _show_messages(self, stack: ExitStack) -> None:
        """The threads of a process share its log, so the first shows its own notes and everyone's warnings."""
        quiet, own = not self.process_group.leads or self.args.log_level in ("error", "critical"), threading.get_ident()
        stack.enter_context(showing_messages(quiet))
        if spawned.threads() > 1:
            shown = logging.getLogger("snugfit").handlers[-1]
            shown.addFilter(lambda record: record.thread == own or record.levelno >= logging.WARNING)

    def memory(self, path: Path) -> ModelMemory:
        held = sum(weight.nbytes for weight in self.model.parameters())
        shape, family = Shape.of(path.model, path.head), family_of(path.model, path.head) if path.is_packed else None
        chunked, base = bool(path.vocabulary and path.vocabulary.chunked), self._used_beside_the_model()
        storage = "fp32" if held > 3 * shape.weights else "bf16" if held > 1.5 * shape.weights else "4bit"
        precision = "fp32" if path.has_cpu_kernels else self.precision
        memory = ModelMemory(shape, family, shape.table, self.device, precision, base, None, storage, chunked)
        return replace(memory, shapes=path.shapes if isinstance(path, FixedPath) else None).running(path.network)

    def _used_beside_the_model(self) -> int:
        parts = (getattr(weight, "_local_tensor", weight) for weight in self.model.parameters())
        return max(0, self.device.used() - sum(part.nbytes for part in parts if part.is_cpu == self.device.is_cpu))

    def _own_part(self, whole: MemoryFootprint, memory: ModelMemory) -> MemoryFootprint:
        if self.sharding:
            whole = sharded(whole, memory, self.sharding.way, self.process_group.size, self.sharding.offload)
        return replace(whole, ends=0)

    def cost(self, path: Path | None) -> Cost:
        return self.memory(path).cost if path else Cost()

    def updater(
        self, optimizer: torch.optim.Optimizer, offload_store: OffloadStore, tell: Callable[[str], None]
    ) -> ScriptUpdater:
        given = self.model, optimizer, offload_store, self.process_group, tell
        if self.sharding and (updater := self.sharding.updater_for(*given)):
            return updater
        if self.sharding:
            self.note(
                f"{type(optimizer).__name__} cannot update part of a weight matrix, so the model is not sharded. To "
                "shard it, give AdamW or SGD."
            )
            self.sharding = None
            self.model.to(self.device.torch)
        layerwise = self._is_layerwise(optimizer)
        self.updates_in_backward = layerwise and self.process_group.size == 1
        if not self.is_fixed:
            return (LayerwiseUpdater if layerwise else ScriptUpdater)(*given)
        if not is_spelt_out(optimizer):
            self.note(f"With {type(optimizer).__name__}, XLA may compile again as it trains. With AdamW it does not.")
        lazy = LazyScriptUpdater(*given)
        lazy.device = self.device
        return lazy

    def _is_layerwise(self, optimizer: torch.optim.Optimizer) -> bool:
        """Arguments that rule it out make it the whole-gradient optimizer of the same name, which clips."""
        name, args = str(getattr(self.args.optim, "value", self.args.optim)), self.args
        is_marked = all(group.get(LAYERWISE) for group in optimizer.param_groups)
        obstacles = {
            "a script's own optimizer, or a checkpoint that was trained without them": not is_marked,
            "XLA": self.is_fixed,
            "gradient accumulation (give gradient_accumulation_steps=1)": args.gradient_accumulation_steps > 1,
            "a batch for each of several devices (train on one)": args.batches_a_step
            > args.gradient_accumulation_steps,
            "fp16, whose loss scaling may redo a step (give bf16)": self.precision == "fp16",
        }
        found = [obstacle for obstacle, holds in obstacles.items() if holds]
        if name.endswith("_layerwise") and found:
            self.note(
                f"Layer-wise updates do not work with {' or '.join(found)}. So {name} updates all layers after the "
                "backward pass, with clipping, and holds all their gradients."
            )
        elif not found and self.process_group.size > 1:
            self.note(f"Several processes must sum their gradients first. {_WHOLE}")
        return not found

    def for_training(self, objective: StepObjective, optimizer: str | None) -> StepRunner:
        """`optimizer` is None if snugfit does not know it, and so cannot offload its state."""
        asked = bool(self.args.gradient_checkpointing or is_checkpointing(inner_of(self.model))) or None
        optimizer = None if self.is_fixed or self.sharding else optimizer
        if self.updates_in_backward and objective.differentiates_itself:
            self.updates_in_backward = False
            self.note(f"The script runs the backward pass itself. {_WHOLE}")
        if objective.path and objective.rows:
            microbatches, watchdog = self._planned(objective, self.memory(objective.path), optimizer, asked)
        else:
            can = getattr(inner_of(self.model), "supports_gradient_checkpointing", False)
            microbatches, watchdog = [MicrobatchConfig(1024, 1024)] * (not asked), self._watchdog()
            microbatches += [MicrobatchConfig(1024, 1024, can)] * (can or bool(asked)) + [
                MicrobatchConfig(1024, 1024, can, offload=True)
            ]
        microbatches = [microbatch for microbatch in microbatches if optimizer or not microbatch.offload]
        if self.updates_in_backward:
            self.note(
                "The optimizer updates each layer during the backward pass, and frees its gradient. So max_grad_norm "
                "clips nothing, callbacks see no gradients, a step is not split into micro-batches, and running out of "
                "memory in the backward pass ends the run."
            )
        return (LayerwiseRunner if self.updates_in_backward else StepRunner)(
            objective,
            self.device,
            self.precision,
            OomFallback(microbatches, self.device),
            watchdog,
            process_group=self.process_group,
            shard=self.sharding.way if self.sharding else None,
        )

    def _planned(
        self, objective: StepObjective, memory: ModelMemory, optimizer: str | None, recompute: bool | None
    ) -> tuple[list[MicrobatchConfig], MemoryWatchdog | None]:
        recipe, longest = (
            Recipe(optimizer=optimizer or "adamw", galore_rank=128),
            objective.cost.of_longest(objective.lengths),
        )
        step = _LATER_STEPS * objective.cost.of(objective.lengths)
        step /= 1 if self.sharding and self.sharding.way == "tensor" else self.process_group.size

        def footprint(microbatch: MicrobatchConfig) -> MemoryFootprint:
            return self._own_part(memory.training(recipe, microbatch, longest), memory)

        planner = Planner(footprint, step, self.device, self.budget, gains_from_size=memory.gains_from_size)
        memory_plan = planner.memory_plan(Execution(recompute=recompute, offload=None if optimizer else False))
        if self.updates_in_backward:
            held = 2 * 4 * max(memory.shape.largest, memory.table * memory.shape.trains_table)
            if whole := in_one_pass(memory_plan, footprint, step, held, bool(recompute)):
                memory_plan = whole
            else:
                self.updates_in_backward = False
                self.note(f"A step does not fit in memory in one pass, so it is split (give a smaller batch). {_WHOLE}")
        microbatches = self.process_group.tell(memory_plan.microbatches)
        if not all(self.process_group.gather(memory_plan.fits)):
            raise memory_plan.refusal("Training")
        log.info(f"Each step runs in {microbatches[0]}.")
        return microbatches, memory_plan.watchdog()

    def for_evaluation(self, objective: StepObjective) -> StepRunner:
        """A whole batch has no smaller form to retry in, so only a budget that was given is worth watching."""
        microbatches, sharding = [MicrobatchConfig(1024, 1024)], self.sharding
        if sharding and not sharding.fits:
            self.shard(objective)
        mesh = sharding and sharding.mesh
        if objective.path:
            memory = self.memory(objective.path)
            footprint = (lambda cost: self._own_part(memory.inference(cost), memory)) if mesh else memory.inference
            microbatches = fit_inference(footprint, self.device, self.budget, None).microbatches
        runner = StepRunner(
            objective,
            self.device,
            self.precision,
            OomFallback(microbatches, self.device),
            self._watchdog() if objective.path or self.args.memory else None,
            process_group=self.process_group,
        )
        if not (sharding and mesh):
            return runner
        return replace(runner, shard=sharding.way, sharing_rows=partial(mesh.sharing_rows, self.process_group))

    def _watchdog(self) -> MemoryWatchdog | None:
        limit = 0.95 * self.budget
        return MemoryWatchdog(self.device.used() + 2**30, limit, limit) if self.device.is_cpu else None
