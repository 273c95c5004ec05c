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
    """Load a trained model to predict or evaluate with.

    Args:
        run: A run folder, a sweep's folder, an export, a Hugging Face model folder or a Hub name.
        device: Such as `cpu`, `cuda`, `cuda:1` or `mps`. By default the fastest.
        memory: A memory limit, such as `"2GiB"`. By default most of what is free.
        processes: The number of processes that share the rows of a table, one for each device.
        special_tokens: Whether a special token in a text, such as `</s>`, is read as that token. By default, as in
            training.

    Returns:
        A `Run` with its weights loaded.

    Raises:
        ModelError: The model cannot be found or loaded.

    Example:
        ```python
        import snugfit

        run = snugfit.load("runs/support", device="cpu")
        print(run.predict("My parcel never came")["label"])
        ```
    """
    opened = Run(run, device, memory, processes, special_tokens)
    with showing_messages(quiet=False):
        opened._predictor  # noqa: B018  A wrong name should fail here, not at the first prediction.
    return opened
