"""`snugfit.report`: a page for a run, or one that compares several."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from snugfit.errors import FolderError, SettingsError
from snugfit.reporting.pages import NAME, write_page
from snugfit.reporting.stored import StoredRun

if TYPE_CHECKING:
    from snugfit.data.formats.sources import Source


def report(
    *runs: str | PathLike[str], out: str | PathLike[str] | None = None, test: "Source" = None,
    slice_by: str | int | None = None,
) -> Path:  # fmt: skip
    """Write an HTML report of one run, or a comparison of several.

    Args:
        *runs: `Run` objects or run folders. Each later one is compared with the first.
        out: The file to write. By default one run's `report.html`; for several, or with `test`, `comparison.html`.
        test: Data to score every run on, in place of its own test data. A label that a classifier lacks counts as an
            error. The runs' folders are not changed.
        slice_by: A column of `test`. The rows that share each of its values are also scored by themselves.

    Returns:
        The path of the file.

    Example:
        ```python
        import snugfit

        print(snugfit.report("runs/support", out="support.html"))
        ```
    """
    if not runs:
        raise SettingsError("No run was given. Give a run folder, or several to compare.")
    if slice_by is not None and test is None:
        raise SettingsError("A run does not keep its data's other columns, so --slice-by needs a --test file.")
    stored = [StoredRun.open(run) for run in runs]
    if test is not None:
        from snugfit.api.rescoring import scored_on

        stored = scored_on(stored, test, slice_by)
    path = Path(out or (Path(runs[0], NAME) if len(runs) == 1 and test is None else "comparison.html")).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_page(stored, path)
    except OSError as error:
        raise FolderError(f"Cannot write {path}: {error}. Choose another --out.") from None
    return path
