"""`--teacher`: it scores the rows before the student is loaded, and is compared with the student at the end."""

import logging
from dataclasses import replace
from typing import Any, Protocol, cast

from snugfit.config import Execution
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import BudgetError, FolderError
from snugfit.inference.predictor import Predictor
from snugfit.inference.running import open_predictor
from snugfit.metrics import Array
from snugfit.reporting.distillation import against_teacher
from snugfit.runs.folder import RunFolder
from snugfit.training.run_spec import RunSpec

log = logging.getLogger(__name__)


class Student(Protocol):
    """A task that takes --teacher."""

    def ask_teacher(self, execution: Execution, base: int) -> tuple[Array, dict[str, Any]]: ...

    def learn_from(self, logits: Array) -> None: ...

    def measure(self, predictor: Predictor) -> dict[str, Any]: ...


def taught(run_spec: RunSpec, process_group: ProcessGroup) -> RunSpec:
    """Every process calls this. Only the leader loads the teacher."""
    if not (name := run_spec.recipe.teacher):
        return run_spec
    task, previous = cast(Student, run_spec.task), run_spec.start.previous

    def ask() -> tuple[Array, dict[str, Any]]:
        try:
            return task.ask_teacher(_execution(run_spec), run_spec.memory.base)
        except BudgetError as error:
            raise BudgetError(f"--teacher {name} does not fit. {error}", error.least_bytes) from None

    logits, facts = process_group.lead(ask)
    run_spec.device.release()
    if previous and previous.teacher_checksum != facts["checksum"]:
        raise FolderError(
            f"Cannot resume: --teacher {name} does not hold the weights that the run started with. Put that model "
            "back, or start over with --overwrite."
        )
    task.learn_from(logits)
    return replace(run_spec, teacher=facts)


def compare(folder: RunFolder, run_spec: RunSpec) -> None:
    """Measure the saved student as the teacher was."""
    details = folder.details()
    if not (found := details.get("distillation")):
        return
    if "student" not in found:
        try:
            predictor = open_predictor(str(folder.path), _execution(run_spec), run_spec.memory.base)
        except BudgetError:  # It was sharded.
            return
        found["student"] = cast(Student, run_spec.task).measure(predictor)
        del predictor
        run_spec.device.release()
        folder.write_details(details)
    log.info(against_teacher(found, folder.metrics(), str(run_spec.recipe.metric)))


def _execution(run_spec: RunSpec) -> Execution:
    return replace(run_spec.start.execution, device=run_spec.device.name, memory=run_spec.budget, micro_tokens=None)
