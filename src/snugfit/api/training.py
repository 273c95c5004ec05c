"""`snugfit.train`: a table and a model name in, an evaluated model out."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from snugfit.config import Execution
from snugfit.config.given import UserSettings, with_config
from snugfit.data.formats.sources import Source, paths_of, short_name
from snugfit.distributed.startup import launched, started
from snugfit.engine.state import Callback
from snugfit.inference.run import Run
from snugfit.runs.folder import RunFolder
from snugfit.training.pipeline import Location, Watchers, lead_run, start_kernel_trials
from snugfit.training.splits import read_splits
from snugfit.training.start import begin
from snugfit.training.tracking import tracking
from snugfit.utils import launchers
from snugfit.utils.messages import showing_messages


def train(
    data: Source = None,
    *,
    eval: Source = None,
    test: Source = None,
    out: Location | None = None,
    config: Location | None = None,
    resume: bool = False,
    resume_from: Location | None = None,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Fine-tune a model on `data`, score it, and save it in the folder `out`.

    `data`, `eval` and `test` are files, folders, patterns, names of data sets, DataFrames or iterables of dicts.
    The `config` file may name them; an argument wins over it.
    `settings` are the fields of `Recipe` and `Execution`. Each callback is called with every finished `Step`.
    """
    settings = with_config(config, {"data": data, "eval": eval, "test": test, "out": out, **settings})
    data, eval, test, out = (settings.pop(name) for name in ("data", "eval", "test", "out"))
    given, folder = (
        UserSettings.of(settings),
        RunFolder(out or launchers.output_folder() or Path("runs", short_name(data)), paths_of(data, eval, test)),
    )
    execution = Execution(**given.execution)
    with ExitStack() as stack:
        process_group = stack.enter_context(launched(execution.processes))
        if process_group.leads:
            warnings = stack.enter_context(showing_messages(quiet))
            stack.enter_context(folder.claimed())
            start = begin(folder, given, resume, resume_from, overwrite)
            watchers = Watchers(stack.enter_context(tracking(start.execution.track)), callbacks, quiet, warnings)
            stage_model = str(folder.path / "model") if start.first_step and not start.recipe.lora else None
            start_kernel_trials(start, process_group)
            splits, execution = read_splits(data, eval, test, start, stage_model), start.execution
            lead_run(
                stack.enter_context(started(process_group, execution.processes)),
                folder,
                start,
                splits,
                stage_model,
                watchers,
            )
    return Run(folder.path, execution.device, execution.memory)
