"""Run a benchmark's parts, and store each one's figures as soon as they are known."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from benchmarks.command import records
from benchmarks.command.catalogue import BENCHMARKS


def run(name: str, arguments: list[str]) -> int:
    """Return the exit code: 1 if a part's figures say that it has not `passed`."""
    benchmark, code = BENCHMARKS[name], 0
    with patch.dict(os.environ, benchmark.environment()):
        module = benchmark.load()
        options = _parse(name, module, arguments)
        chosen, folder = options.pop("parts"), options.pop("results")
        parts = [part for part in module.PARTS if not chosen or part in chosen]
        results = module.run(parts, **options) if hasattr(module, "run") else _in_turn(module, parts, options)
        for part, figures in results:
            path = records.store(folder, name, part, figures)
            print(f"{name} {part} is stored in {path}", flush=True)
            if figures.get("passed") is False:
                code = 1
    return code


def _parse(name: str, module: ModuleType, arguments: list[str]) -> dict:
    known = ", ".join(module.PARTS)
    parser = argparse.ArgumentParser(f"python -m benchmarks run {name}", description=module.__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {known}. Default: all.")
    parser.add_argument(
        "--results", type=Path, default=records.RESULTS, metavar="DIR", help="Default: benchmarks/results."
    )
    if hasattr(module, "add_options"):
        module.add_options(parser)
    given = parser.parse_intermixed_args(arguments)
    for part in given.parts:
        if part not in module.PARTS:
            parser.error(f"there is no part {part!r}. Give any of {known}")
    return vars(given)


def _in_turn(module: ModuleType, parts: list[str], options: dict) -> Iterator[tuple[str, dict]]:
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            figures = module.PARTS[part](Path(folder), **options)
        print(json.dumps(figures), flush=True)
        yield part, figures
