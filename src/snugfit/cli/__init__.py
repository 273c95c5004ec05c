"""The `snugfit` command."""

import io
import os
import sys
from collections.abc import Sequence

from snugfit.cli import commands
from snugfit.cli.flags import parse
from snugfit.errors import SnugfitError, UserError, worded
from snugfit.utils.terminal import printable


@worded(str)
def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 2 for the user's mistake, 3 for what `--strict` or `--require` finds, and 1 otherwise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe would take the locale's encoding, which may lack the user's letters.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        options = parse(arguments)
        status = getattr(commands, options.pop("command"))(**options)
        sys.stdout.flush()
        return status or 0
    except SnugfitError as error:
        print(printable(f"snugfit: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except ModuleNotFoundError as error:  # After an install for exports alone.
        if error.name not in ("torch", "transformers"):
            raise
        print(f"snugfit: This needs {error.name}, which is not installed. Run: pip install snugfit", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("snugfit: interrupted.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
