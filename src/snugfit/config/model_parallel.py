"""The parameters of SageMaker's model-parallel library, as one of snugfit's ways to shard."""

import json
import os
import re
from typing import Any, NamedTuple

_CUTS = re.compile(r"(partitions|\w+_degree)\W+(\d+)")


class Mapped(NamedTuple):
    """`ways` are values of --shard, the closest first. `asked` names the parameters."""

    ways: tuple[str, ...]
    asked: str

    def note(self, way: str | None) -> str:
        used = {"tensor": "tensor parallelism", "fsdp": "FSDP"}.get(way or "")
        return (
            f"snugfit does not use SageMaker's model-parallel library. In place of {self.asked}, "
            f"{f'it shards the model over all the processes with {used}' if used else 'the model stays whole'}."
        )


def model_parallel(processes: int, given: Any = None) -> Mapped | None:
    """From `given`, a script's `mp_parameters`, or else from the job's. None unless they split the model.

    Tensor parallelism here spans all the processes. FSDP stands in for a lower degree, and for every other split.
    """
    text = given or os.environ.get("SM_HP_MP_PARAMETERS", "")
    cuts = {name: int(size) for name, size in _CUTS.findall(text if isinstance(text, str) else json.dumps(text))}
    # For FSDP's own degree, 0 means all the processes.
    cuts = {name: size for name, size in cuts.items() if size > 1 or (name, size) == ("hybrid_shard_degree", 0)}
    if not cuts:
        return None
    ways = ("tensor",) * (cuts.get("tensor_parallel_degree") == processes) + ("fsdp",)
    return Mapped(ways * (processes > 1), ", ".join(f"{name}={size}" for name, size in cuts.items()))
