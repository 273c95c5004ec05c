"""The report that a run leaves in its folder."""

import logging
from pathlib import Path

from snugfit.errors import FolderError
from snugfit.reporting.pages import NAME, write_page
from snugfit.reporting.stored import StoredRun

log = logging.getLogger(__name__)


def refresh_report(folder: Path) -> None:
    """A run goes on without its report."""
    try:
        write_page([StoredRun.open(folder)], folder / NAME)
    except (FolderError, OSError) as error:
        log.warning(f"The report was not updated. Cannot write {folder / NAME}: {error}")
