"""A run's plan, as users see it."""

from dataclasses import dataclass

from snugfit.config.values import show_duration, show_size
from snugfit.errors import plural
from snugfit.models.shape import Shape
from snugfit.planning.planner import MemoryPlan


@dataclass(frozen=True)
class Plan:
    """The memory and time of a whole run, as `plan` predicts them. Memory is per process. Print it for a summary.

    Attributes:
        fits: Whether the peak is within the budget.
        peak_bytes: The predicted peak memory, which is the sum of the five parts below.
        budget_bytes: The memory limit.
        weights_bytes: The model's weights.
        gradients_bytes: Their gradients.
        optimizer_bytes: The optimizer's state.
        activations_bytes: The activations of one micro-batch.
        other_bytes: Everything else, such as libraries and data.
        micro_tokens: The tokens in a micro-batch. Gradients are accumulated over as many as a batch needs.
        recompute: Whether gradient checkpointing is on.
        offload: Whether the optimizer's state is offloaded.
        device: A description of the device.
        steps: The number of optimizer steps.
        seconds: The predicted time.
        measured: True if the time comes from timing real steps, and False if it is estimated from the model's config.
        parameters: The number of parameters.
        trainable_parameters: The number that are trained.
        processes: The number of processes.
        shard: How the model is sharded among them, if it is.
        graphs: Whether steps are replayed as CUDA graphs.

    Example:
        ```python
        import snugfit

        plan = snugfit.plan("support.csv", model="distilbert/distilbert-base-uncased", estimate=True)
        print(plan.fits, plan.peak_bytes / 2**30, plan.seconds)
        ```
    """

    fits: bool
    peak_bytes: int
    budget_bytes: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    other_bytes: int
    micro_tokens: int
    recompute: bool
    offload: bool
    device: str
    steps: int
    seconds: float
    measured: bool
    parameters: int = 0
    trainable_parameters: int = 0
    processes: int = 1
    shard: str | None = None
    graphs: bool = False

    @classmethod
    def of(
        cls,
        memory_plan: MemoryPlan,
        shape: Shape,
        steps: int,
        seconds: float,
        measured: bool,
        processes: int = 1,
        shard: str | None = None,
    ) -> "Plan":
        parts, microbatch = memory_plan.footprint, memory_plan.microbatches[0]
        sizes = [int(size) for size in (parts.weights, parts.gradients, parts.optimizer, parts.activations)]
        weights, gradients, optimizer, activations = sizes
        return cls(
            fits=memory_plan.fits,
            peak_bytes=parts.peak,
            budget_bytes=memory_plan.budget,
            weights_bytes=weights,
            gradients_bytes=gradients,
            optimizer_bytes=optimizer,
            activations_bytes=activations,
            other_bytes=parts.peak - sum(sizes),
            micro_tokens=microbatch.tokens,
            recompute=microbatch.recompute,
            offload=microbatch.offload,
            device=memory_plan.device.describe(),
            steps=steps,
            seconds=round(seconds, 1),
            measured=measured,
            parameters=shape.weights,
            trainable_parameters=shape.trained,
            processes=processes,
            shard=shard,
            graphs=microbatch.graphs,
        )

    def __str__(self) -> str:
        names = ("weights", "gradients", "optimizer", "activations", "other")
        parts = ", ".join(f"{name} {show_size(getattr(self, f'{name}_bytes'))}" for name in names)
        extras = ", gradient checkpointing" * self.recompute + ", optimizer state offloaded" * self.offload
        extras += ", CUDA graphs" * self.graphs
        extras += f", in each of {self.processes} processes" * (self.processes > 1)
        extras += f", sharded by {self.shard}" * bool(self.shard)
        work = f" for {plural(self.steps, 'step')}" if self.steps else " to score and save; no training steps are left"
        # A resume compares the device's description with the stored one, so only its display has the singular.
        device = self.device.replace(", 1 threads", ", 1 thread")
        return (
            f"Trains:  {self.trainable_parameters:,} of {self.parameters:,} parameters\n"
            f"Memory:  {show_size(self.peak_bytes)} at peak, of a {show_size(self.budget_bytes)} budget ({parts})\n"
            f"Runs as: micro-batches of {self.micro_tokens:,} tokens{extras}; on {device}\n"
            f"Time:    about {show_duration(max(1, self.seconds))}{work}"
            + ("" if self.measured else " (a rough estimate from the model's config)")
        )
