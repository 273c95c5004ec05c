"""`snugfit.report`: a page for a run, or one that compares several."""

from os import PathLike
from pathlib import Path

from snugfit.errors import FolderError, SettingsError
from snugfit.reporting.pages import NAME, write_page
from snugfit.reporting.stored import StoredRun


def report(*runs: str | PathLike[str], out: str | PathLike[str] | None = None) -> Path:
    """Write the page, and return its path: by default the run's report.html, or comparison.html for several."""
    if not runs:
        raise SettingsError("A report needs a run. Give the folder of one, or of several to compare.")
    stored = [StoredRun.open(run) for run in runs]
    path = Path(out or (Path(runs[0], NAME) if len(runs) == 1 else "comparison.html")).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_page(stored, path)
    except OSError as error:
        raise FolderError(f"Cannot write {path}: {error}. Choose another --out.") from None
    return path
