"""What a launcher has told this process, through its environment."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_USUAL_PORT = 29500


@dataclass(frozen=True)
class Place:
    """`local_rank` is its number on its own machine. With no `address`, torch's own variables say where to meet."""

    rank: int
    size: int
    local_rank: int
    address: str | None = None


def place(environment: Mapping[str, str] = os.environ) -> Place | None:
    """None unless this is one of several processes. torchrun comes first, since the others may have started it."""
    get = environment.get
    found = None
    if get("RANK") and get("WORLD_SIZE"):
        found = Place(int(environment["RANK"]), int(environment["WORLD_SIZE"]), int(get("LOCAL_RANK", 0)))
    elif get("SLURM_STEP_NUM_TASKS") and not _is_prompt(get("SLURM_TASK_PID")):
        rank, size, local_rank, job = (
            int(get(f"SLURM_{n}", 0)) for n in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID")
        )
        host = first_host(get("SLURM_STEP_NODELIST", "localhost"))
        found = Place(rank, size, local_rank, _address(environment, host, 20_000 + job % 10_000))
    elif get("SM_HOSTS"):
        hosts = sorted(json.loads(environment["SM_HOSTS"]))
        # A model-parallel job starts a process for each GPU, with mpirun. Any other starts one on each host.
        usual = {"RANK": hosts.index(get("SM_CURRENT_HOST")), "SIZE": len(hosts), "LOCAL_RANK": 0}
        rank, size, local_rank = (int(get(f"OMPI_COMM_WORLD_{name}", value)) for name, value in usual.items())
        found = Place(rank, size, local_rank, _address(environment, hosts[0], _USUAL_PORT))
    return found if found and found.size > 1 else None


def _is_prompt(task: str | None) -> bool:
    """In an interactive job of srun, the task is a shell with no script. What is typed there runs in no other task."""
    with suppress(OSError, ValueError):
        program, *arguments = Path(f"/proc/{task}/cmdline").read_bytes().decode().rstrip("\0").split("\0")
        is_shell = re.fullmatch(r"-?(ba|da|z|k|t?c|fi)?sh", Path(program).name)
        return bool(is_shell) and all(argument.startswith("-") for argument in arguments)
    return False


def _address(environment: Mapping[str, str], host: str, port: int) -> str:
    return f"tcp://{environment.get('MASTER_ADDR', host)}:{environment.get('MASTER_PORT', port)}"


def first_host(hosts: str) -> str:
    """Of a Slurm list, such as gpu[03-05,09],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def output_folder() -> str | None:
    """The one that SageMaker keeps."""
    return os.environ.get("SM_MODEL_DIR")
