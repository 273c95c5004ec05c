"""The device, the processes and the memory plan under a script's Trainer."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from snugfit.api.session import holding
from snugfit.batching import Cost
from snugfit.compat.job import StepJob, is_checkpointing
from snugfit.compat.paths import Path, inner_of
from snugfit.compat.unpadding import head_of
from snugfit.config import Execution, Recipe
from snugfit.engine.ladder import Ladder, Rung
from snugfit.engine.passes import Passes
from snugfit.errors import SettingsError
from snugfit.messages import showing_messages
from snugfit.models.shape import Shape
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import Planner, fit_inference
from snugfit.runtime.device import Device, changing_shapes
from snugfit.runtime.guard import Guard
from snugfit.runtime.joining import joined
from snugfit.speedups.families import family_of

log = logging.getLogger(__name__)
# The plan sees only the first step.
_LATER_STEPS = 1.25


class Machine:
    def __init__(self, args: Any, model: Any) -> None:
        self.args = args
        self.model = model
        self.team = joined()
        self.device = Device.choose("cpu" if args.use_cpu else None, self.team.seat, self.team.seats)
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
            raise SettingsError("The model has no weights to train. Set requires_grad on at least one.")
        if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in trained):
            self.note("The weights are in half precision, where small updates are lost. They are now in fp32.")
            self.model.float()
        for weight in trained if self.device.is_cpu else ():
            weight.data = weight.data.clone()  # Off the mapped file, where it is not aligned.
        for weight in self.model.parameters() if self.team.size > 1 else ():
            if weight.is_floating_point():
                self.team.sum([weight.data if self.team.leads else weight.data.zero_()])

    @contextmanager
    def working(self) -> Iterator[None]:
        """Inside, the budget holds and notes are shown. Training enters it again to evaluate."""
        if self._is_working:
            yield
            return
        self.budget = Execution(memory=self.args.memory).memory or self.device.default_budget(self.team.seats)
        with ExitStack() as stack:
            stack.enter_context(showing_messages(not self.team.leads or self.args.log_level in ("error", "critical")))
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

    def for_training(self, job: StepJob, optimizer: str | None) -> Passes:
        """`optimizer` is None if snugfit does not know it, and so cannot offload its state."""
        asked = bool(self.args.gradient_checkpointing or is_checkpointing(inner_of(self.model))) or None
        if job.path and job.rows:
            rungs, guard = self._planned(job, self.memory(job.path), optimizer, asked)
        else:
            can = getattr(inner_of(self.model), "supports_gradient_checkpointing", False)
            rungs, guard = [Rung(1024, 1024)] * (not asked), self._guard()
            rungs += [Rung(1024, 1024, can)] * (can or bool(asked)) + [Rung(1024, 1024, can, offload=True)]
        rungs = [rung for rung in rungs if optimizer or not rung.offload]
        return Passes(job, self.device, self.precision, Ladder(rungs, self.device), guard, team=self.team)

    def _planned(
        self, job: StepJob, memory: ModelMemory, optimizer: str | None, recompute: bool | None
    ) -> tuple[list[Rung], Guard | None]:
        recipe, longest = Recipe(optimizer=optimizer or "adamw", galore_rank=128), job.cost.of_longest(job.lengths)
        step = _LATER_STEPS * job.cost.of(job.lengths) / self.team.size
        planner = Planner(
            lambda rung: replace(memory.training(recipe, rung, longest), ends=0),
            step,
            self.device,
            self.budget,
            gains_from_size=memory.gains_from_size,
        )
        fit = planner.fit(Execution(recompute=recompute, offload=None if optimizer else False))
        rungs = self.team.tell(fit.rungs)
        if not all(self.team.gather(fit.fits)):
            raise fit.refusal("Training")
        log.info(f"Each step runs in {rungs[0]}.")
        return rungs, fit.guard()

    def for_evaluation(self, job: StepJob) -> Passes:
        rungs = [Rung(1024, 1024)]
        if job.path:
            rungs = fit_inference(self.memory(job.path).inference, self.device, self.budget, None).rungs
        return Passes(job, self.device, self.precision, Ladder(rungs, self.device), self._guard(), team=self.team)

    def _guard(self) -> Guard | None:
        limit = 0.95 * self.budget
        return Guard(self.device.used() + 2**30, limit, limit) if self.device.is_cpu else None
