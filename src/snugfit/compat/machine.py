"""The device, the processes and the memory plan under a script's Trainer."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from snugfit.batching import Cost
from snugfit.compat.objective import StepObjective, is_checkpointing
from snugfit.compat.paths import Path, inner_of
from snugfit.compat.unpadding import head_of
from snugfit.config import Execution, Recipe
from snugfit.distributed.startup import joined
from snugfit.engine.fallback import MicrobatchConfig, OomFallback
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError
from snugfit.models.shape import Shape
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import Planner, fit_inference
from snugfit.runtime.device import changing_shapes
from snugfit.runtime.devices import choose_device
from snugfit.runtime.watchdog import MemoryWatchdog
from snugfit.speedups.families import family_of
from snugfit.training.runner import holding
from snugfit.utils.messages import showing_messages

log = logging.getLogger(__name__)
# The plan sees only the first step.
_LATER_STEPS = 1.25


class Machine:
    def __init__(self, args: Any, model: Any) -> None:
        self.args = args
        self.model = model
        self.process_group = joined()
        self.device = choose_device(
            "cpu" if args.use_cpu else None, self.process_group.local_rank, self.process_group.local_size
        )
        self.budget = 0
        self._noted: set[str] = set()
        self._is_working = False
        if self.device.kind == "xla":
            raise SettingsError("XLA needs fixed shapes, which a script's collator does not give. Use snugfit train.")
        with self.working():
            for note in args.notes:
                self.note(note)
            self.precision = self._precision()
            self._place()

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            log.info(f"Note: {text}")

    def _precision(self) -> str:
        is_t5 = "t5" in getattr(getattr(self.model, "config", None), "model_type", "")
        if self.args.fp16 and (self.device.is_cpu or is_t5):
            safe = self.device.default_precision(overflows_fp16=True)
            self.note(f"{'fp16 is slow on a CPU' if self.device.is_cpu else 'T5 overflows fp16'}, so this uses {safe}.")
            return safe
        return "fp16" if self.args.fp16 else "bf16" if self.args.bf16 else "fp32"

    def _place(self) -> None:
        if self.args.tf32 is not None:
            torch.set_float32_matmul_precision("high" if self.args.tf32 and self.device.kind == "cuda" else "highest")
        if not getattr(inner_of(self.model), "is_quantized", False):
            self.model.to(self.device.torch)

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
                self.process_group.sum([weight.data if self.process_group.leads else weight.data.zero_()])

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
            stack.enter_context(
                showing_messages(not self.process_group.leads or self.args.log_level in ("error", "critical"))
            )
            stack.enter_context(holding(self.device, self.budget))
            if head_of(inner_of(self.model)) and not self.args.bf16:
                stack.enter_context(changing_shapes("fp32"))
            self._is_working = True
            stack.callback(setattr, self, "_is_working", False)
            yield

    def memory(self, path: Path) -> ModelMemory:
        held = sum(weight.nbytes for weight in self.model.parameters())
        shape, family = Shape.of(path.model, path.head), family_of(path.model, path.head) if path.is_packed else None
        chunked, base = bool(path.vocabulary and path.vocabulary.chunked), max(0, self.device.used() - held)
        storage = "fp32" if held > 3 * shape.weights else "bf16" if held > 1.5 * shape.weights else "4bit"
        memory = ModelMemory(shape, family, shape.table, self.device, self.precision, base, None, storage, chunked)
        return memory.running(path.network)

    def cost(self, path: Path | None) -> Cost:
        return self.memory(path).cost if path else Cost()

    def for_training(self, objective: StepObjective, optimizer: str | None) -> StepRunner:
        """`optimizer` is None if snugfit does not know it, and so cannot offload its state."""
        asked = bool(self.args.gradient_checkpointing or is_checkpointing(inner_of(self.model))) or None
        if objective.path and objective.rows:
            microbatches, watchdog = self._planned(objective, self.memory(objective.path), optimizer, asked)
        else:
            can = getattr(inner_of(self.model), "supports_gradient_checkpointing", False)
            microbatches, watchdog = [MicrobatchConfig(1024, 1024)] * (not asked), self._watchdog()
            microbatches += [MicrobatchConfig(1024, 1024, can)] * (can or bool(asked)) + [
                MicrobatchConfig(1024, 1024, can, offload=True)
            ]
        microbatches = [microbatch for microbatch in microbatches if optimizer or not microbatch.offload]
        return StepRunner(
            objective,
            self.device,
            self.precision,
            OomFallback(microbatches, self.device),
            watchdog,
            process_group=self.process_group,
        )

    def _planned(
        self, objective: StepObjective, memory: ModelMemory, optimizer: str | None, recompute: bool | None
    ) -> tuple[list[MicrobatchConfig], MemoryWatchdog | None]:
        recipe, longest = (
            Recipe(optimizer=optimizer or "adamw", galore_rank=128),
            objective.cost.of_longest(objective.lengths),
        )
        step = _LATER_STEPS * objective.cost.of(objective.lengths) / self.process_group.size
        planner = Planner(
            lambda microbatch: replace(memory.training(recipe, microbatch, longest), ends=0),
            step,
            self.device,
            self.budget,
            gains_from_size=memory.gains_from_size,
        )
        memory_plan = planner.memory_plan(Execution(recompute=recompute, offload=None if optimizer else False))
        microbatches = self.process_group.tell(memory_plan.microbatches)
        if not all(self.process_group.gather(memory_plan.fits)):
            raise memory_plan.refusal("Training")
        log.info(f"Each step runs in {microbatches[0]}.")
        return microbatches, memory_plan.watchdog()

    def for_evaluation(self, objective: StepObjective) -> StepRunner:
        microbatches = [MicrobatchConfig(1024, 1024)]
        if objective.path:
            microbatches = fit_inference(
                self.memory(objective.path).inference, self.device, self.budget, None
            ).microbatches
        return StepRunner(
            objective,
            self.device,
            self.precision,
            OomFallback(microbatches, self.device),
            self._watchdog(),
            process_group=self.process_group,
        )

    def _watchdog(self) -> MemoryWatchdog | None:
        limit = 0.95 * self.budget
        return MemoryWatchdog(self.device.used() + 2**30, limit, limit) if self.device.is_cpu else None
