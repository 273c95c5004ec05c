"""`snugfit.load`: a trained model, ready to use."""

from os import PathLike

from snugfit.inference.run import Run
from snugfit.utils.messages import showing_messages


def load(
    run: str | PathLike[str],
    *,
    device: str | None = None,
    memory: int | str | None = None,
    processes: int | None = None,
    special_tokens: bool | None = None,
) -> Run:
    """Open a run folder, a Hugging Face model folder or a hub name. `memory` is a ceiling, such as "2GiB".

    So many `processes` share the rows of each table. `special_tokens` overrides the setting saved with the model.
    """
    opened = Run(run, device, memory, processes, special_tokens)
    with showing_messages(quiet=False):
        opened._predictor  # noqa: B018  A wrong name should fail here, not at the first prediction.
    return opened
