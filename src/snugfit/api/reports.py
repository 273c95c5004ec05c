"""`snugfit.report`: a page for a run, or one that compares several."""

from os import PathLike
from pathlib import Path

from snugfit.errors import FolderError, SettingsError
from snugfit.reporting.pages import NAME, write_page
from snugfit.reporting.stored import StoredRun


def report(*runs: str | PathLike[str], out: str | PathLike[str] | None = None) -> Path:
    """Write an HTML report of one run, or a comparison of several.

    Args:
        *runs: `Run` objects or run folders. Each later one is compared with the first.
        out: The file to write. By default the run's `report.html`, or `comparison.html` for several runs.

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
    stored = [StoredRun.open(run) for run in runs]
    path = Path(out or (Path(runs[0], NAME) if len(runs) == 1 else "comparison.html")).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_page(stored, path)
    except OSError as error:
        raise FolderError(f"Cannot write {path}: {error}. Choose another --out.") from None
    return path
