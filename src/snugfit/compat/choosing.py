"""Whether a script's batches take the padding-free path or run whole. The first batch with labels decides."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from snugfit.compat.batches import Batch
from snugfit.compat.fixed import FixedPath
from snugfit.compat.machine import Machine
from snugfit.compat.objective import ScriptLoss, StepObjective
from snugfit.compat.paths import Path, inner_of, readable
from snugfit.kernels.cpu import cpu_kernels
from snugfit.kernels.verdicts import proven
from snugfit.speedups.tuning import Target

# Of a model's matrices, so many at each end.
_COMPARED = 8


@dataclass
class Chooser:
    """`paths` has the choice for training, under True, and any earlier one for evaluation."""

    machine: Machine
    paths: dict[bool, Path | None] = field(default_factory=dict)

    def for_training(self, batch: Batch, loss: ScriptLoss, is_stock: bool, always_sums: bool) -> StepObjective:
        machine = self.machine
        with self._trying(loss) as tried:
            path = self.paths[True] = self._proven(batch, tried, training=True) if is_stock else None
            sums = machine.args.batches_a_step > 1 and (always_sums or tried.divides_by_items(batch, path))
        if not path:
            machine.note(
                "With this loss or these inputs, a row's loss may depend on the other rows of its batch. So each "
                "batch runs whole, not in micro-batches."
                + " XLA compiles each new shape, so pad all batches to one length."
                * machine.is_fixed
            )
        return self._objective(loss, path, sums, bool(path) or machine.process_group.size > 1 or machine.is_fixed)

    def for_evaluation(self, batch: Batch, loss: ScriptLoss, is_stock: bool, is_labelled: bool) -> StepObjective:
        path = self.paths.get(True, self.paths.get(False)) if is_stock else None
        if is_stock and not self.paths and is_labelled:
            with self._trying(loss) as tried:
                path = self.paths[False] = self._proven(batch, tried, training=False)
        elif is_stock and not self.paths:
            with self.machine.sharding.trying() if self.machine.sharding else nullcontext():
                path = self.offered(batch, loss, training=False)
        return self._objective(loss, path, False, False)

    def _objective(self, loss: ScriptLoss, path: Path | None, sums: bool, keeps_gradients: bool) -> StepObjective:
        cost = self.machine.cost(path)
        return StepObjective(
            loss, path.within(cost) if isinstance(path, FixedPath) else path, cost, sums, keeps_gradients
        )

    @contextmanager
    def _trying(self, loss: ScriptLoss) -> Iterator[ScriptLoss]:
        """On XLA each trial would compile a shape of its own."""
        sharding = self.machine.sharding
        with sharding.trying() if sharding else self.machine.on_host():
            yield replace(loss, device=self.machine.device.torch)

    def offered(self, batch: Batch, loss: ScriptLoss, training: bool) -> Path | None:
        machine, precision, smoothing = self.machine, self.machine.precision, self.machine.args.label_smoothing_factor
        if machine.is_fixed:
            if not (found := readable(loss.model, batch)):
                return None
            share = machine.args.batches_a_step / machine.process_group.size if training else 1
            most = math.ceil(len(found[1].counts) * share)
            return FixedPath.of(inner_of(loss.model), *found, batch, smoothing, most)
        kernels = proven(machine.device, precision, tries=training)
        if machine.device.is_cpu:
            width = getattr(getattr(loss.model, "config", None), "hidden_size", 0)
            kernels = cpu_kernels(width, precision, builds=training)
        with _few_gradients(loss.model, training and machine.updates_in_backward):
            return Path.choose(loss.model, batch, Target(loss.device, kernels, precision), smoothing, training)

    def _proven(self, batch: Batch, loss: ScriptLoss, training: bool) -> Path | None:
        path = self.offered(batch, loss, training)
        return path if all(self.machine.process_group.gather(bool(path and path.gives(loss, batch)))) else None


@contextmanager
def _few_gradients(model: Any, is_wanted: bool) -> Iterator[None]:
    """Layer-wise updates never hold all the gradients, so the comparison with the stock model must not either."""
    matrices = [weight for weight in model.parameters() if is_wanted and weight.requires_grad and weight.dim() > 1]
    try:
        for weight in matrices[_COMPARED:-_COMPARED]:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in matrices:
            weight.requires_grad_(True)
