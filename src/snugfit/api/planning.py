"""`snugfit.plan`: the memory and time of a run, before it starts."""

import logging
from os import PathLike
from typing import Unpack

from snugfit.config.given import UserSettings, with_config
from snugfit.config.typed import PreviewSettings
from snugfit.data.formats.sources import Source
from snugfit.data.splits import DatasetSplits
from snugfit.distributed.process_group import ProcessGroup
from snugfit.planning.plan import Plan
from snugfit.runtime.devices import choose_device, device_named
from snugfit.training.splits import read_splits
from snugfit.training.start import RunStart
from snugfit.utils.messages import showing_messages

log = logging.getLogger(__name__)
_TIMING_SECONDS = 6


def plan(
    data: Source = None,
    *,
    eval: Source = None,
    test: Source = None,
    config: str | PathLike[str] | None = None,
    estimate: bool = False,
    quiet: bool = False,
    **settings: Unpack[PreviewSettings],
) -> Plan:
    """Predict the memory and time that `train` would need with the same arguments.

    It loads the model and times a few seconds of real training. It reads only the model's config if `estimate` is
    set, if the model does not fit here, or if `device` names a device that is not here, with `memory` as its size.

    Args:
        data: The training data, as in `train`.
        eval: Validation data, as in `train`.
        test: Test data, as in `train`.
        config: A YAML, JSON or TOML file of settings. Arguments override it.
        estimate: Do not download or load the weights. The time is then a rough estimate.
        quiet: Hide progress and information. Warnings are still shown.
        **settings: Any field of `Recipe` or `Execution`.

    Returns:
        A `Plan`. Print it for a summary.

    Raises:
        BudgetError: The run cannot fit in the `memory` that was given, on a device that is here.

    Example:
        ```python
        import snugfit

        plan = snugfit.plan("support.csv", model="distilbert/distilbert-base-uncased", memory="4GiB", estimate=True)
        print(plan)
        ```
    """
    arguments = with_config(config, {"data": data, "eval": eval, "test": test, "out": None, **settings})
    data, eval, test, _ = (arguments.pop(name) for name in ("data", "eval", "test", "out"))
    start = RunStart.fresh(UserSettings.of(arguments))
    with showing_messages(quiet):
        return _plan(start, read_splits(data, eval, test, start), estimate)


def _plan(start: RunStart, splits: DatasetSplits, estimate: bool) -> Plan:
    from snugfit.training.loading import loaded, planned
    from snugfit.training.run_spec import set_up
    from snugfit.training.time_limit import timed

    named, budget = start.execution.device, start.execution.memory
    device = device_named(named) if named and budget else choose_device(named)
    count = start.execution.processes or 1
    run_spec = set_up(
        start,
        splits,
        device,
        process_group=ProcessGroup(size=count, local_size=count),
    )
    memory_plan = run_spec.memory_plan()
    if (
        memory_plan.fits
        and not (estimate or run_spec.shard)
        and device.present
        and memory_plan.footprint.peak <= device.default_budget()
    ):
        with loaded(run_spec, None, _TIMING_SECONDS) as loaded_model:
            return planned(run_spec, loaded_model)[1]
    if not memory_plan.fits:
        if budget and device.present:
            raise run_spec.refusal(memory_plan)
        log.warning(str(run_spec.refusal(memory_plan)))
    return timed(run_spec, memory_plan, run_spec.estimated_pace(memory_plan), False, run_spec.elapsed())[1]
