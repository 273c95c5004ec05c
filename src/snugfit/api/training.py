"""`snugfit.train`: a table and a model name in, an evaluated model out."""

from collections.abc import Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Unpack

from snugfit.config import Execution
from snugfit.config.given import UserSettings, with_config
from snugfit.config.typed import TrainSettings
from snugfit.data.formats.sources import Source, paths_of, short_name
from snugfit.distributed.startup import launched, started
from snugfit.engine.state import Callback
from snugfit.inference.run import Run
from snugfit.runs.folder import RunFolder
from snugfit.runtime import threads
from snugfit.training.splits import read_splits
from snugfit.training.start import begin
from snugfit.training.tracking import tracking
from snugfit.utils import launchers
from snugfit.utils.messages import showing_messages

Location = str | PathLike[str]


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
    **settings: Unpack[TrainSettings],
) -> Run:
    """Fine-tune a model, evaluate it, and save it in a run folder.

    Args:
        data: The training data: a file, folder or glob pattern, a data set's name, a DataFrame, a `datasets` data
            set or an iterable of dicts. The task and the columns are inferred unless settings name them.
        eval: Validation data, which picks the best weights. By default a share of `data` is held out.
        test: Test data, which is scored once with the saved model.
        out: The run folder. By default it is named after the data, under `runs/`.
        config: A YAML, JSON or TOML file of settings. It may also name the data and `out`. Arguments override it.
        resume: Continue the run in `out` from its last checkpoint, or start it if there is none.
        resume_from: Another run folder to continue from. It is left unchanged.
        overwrite: Replace an earlier run in `out`.
        callbacks: Functions that are called with a `Step` after every optimizer step.
        quiet: Hide progress and information. Warnings are still shown.
        **settings: Any field of `Recipe` or `Execution`, such as `model`, `epochs`, `lr`, `lora` or `memory`.

    Returns:
        The `Run`, with its `metrics`, ready to `predict`.

    Raises:
        UserError: The data, the model, a setting, the folder or the memory budget cannot work.
        TrainingError: Training started but cannot continue.
        Stopped: Ctrl-C or SIGTERM arrived. A checkpoint is saved for `resume=True`.

    Example:
        ```python
        import snugfit

        run = snugfit.train(
            "support.csv",
            test="support-test.csv",
            model="sentence-transformers/all-MiniLM-L6-v2",
            epochs=3,
            out="runs/first",
        )
        print(run.metrics["test"]["accuracy"])
        ```
    """
    arguments = with_config(config, {"data": data, "eval": eval, "test": test, "out": out, **settings})
    data, eval, test, out = (arguments.pop(name) for name in ("data", "eval", "test", "out"))
    given, folder = (
        UserSettings.of(arguments),
        RunFolder(out or launchers.output_folder() or Path("runs", short_name(data)), paths_of(data, eval, test)),
    )
    execution = Execution(**given.execution)
    with ExitStack() as stack:
        process_group = stack.enter_context(launched(execution.processes))
        if process_group.leads:
            warnings = stack.enter_context(showing_messages(quiet))
            stack.enter_context(folder.claimed())
            start = begin(folder, given, resume, resume_from, overwrite)
            trackers = stack.enter_context(tracking(start.execution.track))
            stage_model = str(folder.path / "model") if start.first_step and not start.recipe.lora else None
            splits, execution = read_splits(data, eval, test, start, stage_model), start.execution
            # This imports torch, so it waits until the settings and the data have passed.
            from snugfit.training.pipeline import Watchers, lead_run, start_kernel_trials

            start_kernel_trials(start, process_group)
            if process_group.size == 1:  # A launcher gives its processes their threads.
                stack.enter_context(threads.chosen(execution.processes, start.previous))
            lead_run(
                stack.enter_context(started(process_group, execution.processes)),
                folder,
                start,
                splits,
                stage_model,
                Watchers(trackers, callbacks, quiet, warnings),
            )
    return Run(folder.path, execution.device, execution.memory)
