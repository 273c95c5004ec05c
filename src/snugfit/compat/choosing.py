"""Whether a script's batches take the padding-free path or run whole. The first batch with labels decides."""

from dataclasses import dataclass, field

from snugfit.compat.batches import Batch
from snugfit.compat.machine import Machine
from snugfit.compat.objective import ScriptLoss, StepObjective
from snugfit.compat.paths import Path
from snugfit.kernels.cpu import cpu_kernels
from snugfit.kernels.verdicts import proven
from snugfit.speedups.tuning import Target


@dataclass
class Chooser:
    """`paths` has the choice for training, under True, and any earlier one for evaluation."""

    machine: Machine
    paths: dict[bool, Path | None] = field(default_factory=dict)

    def for_training(self, batch: Batch, loss: ScriptLoss, is_stock: bool, always_sums: bool) -> StepObjective:
        machine = self.machine
        path = self.paths[True] = self._proven(batch, loss, training=True) if is_stock else None
        if not path:
            machine.note(
                "With this loss or these inputs, a row's loss may depend on the other rows of its batch. So each "
                "batch runs whole, not in micro-batches."
            )
        sums = machine.args.batches_a_step > 1 and (always_sums or loss.divides_by_items(batch, path))
        return StepObjective(loss, path, machine.cost(path), sums, bool(path) or machine.process_group.size > 1)

    def for_evaluation(self, batch: Batch, loss: ScriptLoss, is_stock: bool, is_labelled: bool) -> StepObjective:
        path = self.paths.get(True, self.paths.get(False)) if is_stock else None
        if is_stock and not self.paths and is_labelled:
            path = self.paths[False] = self._proven(batch, loss, training=False)
        elif is_stock and not self.paths:
            path = self._offered(batch, loss, training=False)
        return StepObjective(loss, path, self.machine.cost(path), False, False)

    def _offered(self, batch: Batch, loss: ScriptLoss, training: bool) -> Path | None:
        precision = self.machine.precision
        kernels = proven(self.machine.device, precision, tries=training)
        if self.machine.device.is_cpu and precision == "fp32":
            width = getattr(getattr(loss.model, "config", None), "hidden_size", 0)
            kernels = cpu_kernels(width, precision, builds=training)
        target = Target(loss.device, kernels, precision)
        return Path.choose(loss.model, batch, target, self.machine.args.label_smoothing_factor, training)

    def _proven(self, batch: Batch, loss: ScriptLoss, training: bool) -> Path | None:
        path = self._offered(batch, loss, training)
        return path if all(self.machine.process_group.gather(bool(path and path.gives(loss, batch)))) else None
