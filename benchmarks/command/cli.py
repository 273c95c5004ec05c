"""Run snugfit's benchmarks, and write their results into the docs."""

import argparse

from benchmarks.command import records, render, runner
from benchmarks.command.catalogue import BENCHMARKS
from benchmarks.data import download
from benchmarks.data.sources import SOURCES


def main(arguments: list[str]) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.command == "run":
        return runner.run(given.name, given.arguments)
    if given.command == "data":
        for name in given.names:
            if name not in SOURCES:
                parser.error(f"there is no data set {name!r}. Give any of {', '.join(SOURCES)}")
        succeeded = [download.get(name) for name in given.names or SOURCES]
        return 0 if all(succeeded) else 1
    if given.command == "list":
        for name, benchmark in BENCHMARKS.items():
            print(f"{name:<17}{benchmark.measures}. Needs {benchmark.needs()}.")
        return 0
    changed = render.write(render.DOCS, records.RESULTS)
    print("\n".join(f"Wrote {path}" for path in changed) or "The docs are up to date.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="Name each benchmark, with what it measures and needs.")
    run = commands.add_parser("run", help="Run a benchmark and store its results. `run NAME --help` lists its parts.")
    run.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="One that `list` names.")
    parts = run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="PART", help="Default: all of them.")
    parts.required = False
    commands.add_parser("render", help="Write the stored results into the docs.")
    data = commands.add_parser("data", help="Download public data sets from their makers.")
    data.add_argument("names", nargs="*", metavar="NAME", help=f"Any of {', '.join(SOURCES)}. Default: all.")
    return parser
