"""One process's part of a sharded run's memory. `benchmarks.sharding` compares it with what runs take."""

from dataclasses import replace

from snugfit.planning.memory import MIB, WARM_UP, MemoryFootprint, ModelMemory

# On a CPU: importing torch's distributed tensors, or DeepSpeed.
_DTENSOR_BYTES, _DEEPSPEED_BYTES = 30 * MIB, 150 * MIB
_ZERO_BUCKET = 64 * MIB
# Under tensor parallelism: the part of a layer's activations that is not cut, around its norms.
_UNCUT = 0.3
# The tensors that are on their way into or out of a checkpoint.
_IN_TRANSIT = 2 * 64 * MIB


def sharded(whole: MemoryFootprint, memory: ModelMemory, way: str, processes: int, offload: bool) -> MemoryFootprint:
    """`whole` is the footprint of the same run in one process."""
    is_cpu, layers = memory.device.is_cpu, memory.shape.by_layer or ((0, 0),)
    (cut, layer), (trained, trained_layer) = ((4 * sum(sizes), 4 * max(sizes)) for sizes in zip(*layers, strict=True))
    own = 0 if offload and not is_cpu and way != "tensor" else 1 / processes
    uncut, table = whole.weights - cut, 4 * memory.shape.table
    if way.startswith("zero"):
        stage = int(way[-1])
        found = replace(
            whole,
            weights=whole.weights * (own if stage == 3 else 1),
            gradients=whole.gradients * (1 / processes if stage >= 2 else 1),
            # Its optimizer has a copy of its own of the weights.
            optimizer=(whole.optimizer + whole.gradients) * own,
            # An update flattens the gradients and gathers the weights, once the activations are gone.
            activations=max(whole.activations, 2 * whole.gradients * (1 / processes if stage == 3 else 1)),
            other=whole.other + _ZERO_BUCKET + 2 * max(layer, table) + _DEEPSPEED_BYTES * is_cpu,
        )
    else:
        gradients = max(0, whole.gradients - trained * (1 - own))
        # FSDP has a gathered layer, the buffer that it came in and the next one's; and as many for its gradients.
        at_work = 3 * (layer + trained_layer) * (way == "fsdp")
        found = replace(
            whole,
            weights=uncut + cut * own,
            gradients=gradients,
            optimizer=whole.optimizer * gradients / max(1, whole.gradients),
            activations=whole.activations * (_UNCUT + (1 - _UNCUT) / processes if way == "tensor" else 1),
            other=whole.other + at_work + _DTENSOR_BYTES * is_cpu - memory.casts(cut // 4),
            burst=whole.burst + at_work,
        )
    # The leader puts the model together with the layers' matrices on disk. DeepSpeed holds its memory till then.
    held = found.working - found.activations if way.startswith("zero") else memory.base + WARM_UP
    saving = held + uncut + table + _IN_TRANSIT
    return replace(found, ends=saving * is_cpu)
