"""Write the manual's generated reference pages: python -m scripts.reference"""

import argparse
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import snugfit
from snugfit.cli.flags import grammar
from snugfit.config.settings import Execution, Generation, Recipe, flag, help_text
from snugfit.config.trainer_arguments import FATES, HONOURED, NEEDLESS, REFUSED

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
SETTINGS = {
    Recipe: ("Recipe settings", "These change the result. A run records them, and a resume must keep them."),
    Execution: ("Execution settings", "These change how the work is carried out, and the result only by rounding."),
    Generation: ("Generation settings", "These are for `evaluate` and `predict` with a generative model."),
}


def cell(text: str) -> str:
    """Help text for a table: flags become code, and nothing is read as a column's end or as HTML."""
    text = re.sub(r"(?<![`\w])--[a-z][\w-]*", r"`\g<0>`", text)
    return text.replace("|", r"\|").replace("<", "&lt;")


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def usage(name: str, metavar: str | None) -> str:
    return "`" + f"{name} {metavar or ''}".strip().replace("|", " or ") + "`"


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Each setting is a flag (`--batch-size 16`), a keyword (`batch_size=16`) and a key in a YAML, JSON or TOML "
        "file given with `--config` (`batch_size: 16`). Flags and keywords override the file, which may also hold "
        "`data`, `eval`, `test` and `out`. An on/off flag has a `--no-` form."
    )
    for kind, (title, meaning) in SETTINGS.items():
        shown = [setting for setting in dataclasses.fields(kind) if setting.metadata["help"]]
        rows = [(usage(flag(one.name), one.metadata["metavar"]), cell(help_text(one))) for one in shown]
        yield from (f"## {title}", meaning, table(["Flag", "Meaning"], rows))


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "Results go to standard output, and progress and warnings to standard error."
    exits = [("0", "Success"), ("1", "A failure, or a stop by a signal"), ("2", "A mistake in the input")]
    yield table(["Exit code", "Meaning"], [*exits, ("3", "`check --strict` found an error or a warning")])
    described = {help_text(one) for kind in SETTINGS for one in dataclasses.fields(kind) if one.metadata["help"]}
    for name, parser in grammar()[1].items():
        actions = [action for action in parser._actions if not isinstance(action, argparse._HelpAction)]
        own = [action for action in actions if action.help not in described]
        rows = [(usage(*argument_of(action)), cell(action.help or "")) for action in own]
        yield from (f"## snugfit {name}", parser.description, table(["Argument", "Meaning"], rows))
        if shared := [f"`{action.option_strings[0]}`" for action in actions if action not in own]:
            yield f"It also takes these [settings](settings.md): {', '.join(shared)}."


def argument_of(action: argparse.Action) -> tuple[str, str]:
    value = "|".join(action.choices) if action.choices else str(action.metavar or "")
    return action.option_strings[0] if action.option_strings else "", value


def trainer_arguments() -> Iterator[str]:
    yield "# TrainingArguments in snugfit.compat"
    yield (
        "What [`snugfit.compat`](../how-to/trainer.md) does with each argument, and with each field of "
        "`accelerator_config`."
    )
    for kind, title in ((HONOURED, "Supported"), (NEEDLESS, "Accepted but not needed"), (REFUSED, "Refused")):
        texts = dict.fromkeys(fate.text for fate in FATES.values() if fate.kind == kind)
        rows = []
        for text in texts:
            names = sorted(name for name, fate in FATES.items() if (fate.kind, fate.text) == (kind, text))
            rows.append((", ".join(f"`{name}`" for name in names), text or "As in transformers."))
        yield from (f"## {title}", table(["Arguments", "What snugfit does"], rows))


def docstring(thing: Any) -> Iterator[str]:
    """A Google-style docstring as Markdown."""
    opening, *sections = re.split(r"(?m)^(\w+):\n", inspect.cleandoc(thing.__doc__ or ""))
    yield opening.strip()
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title in ("Args", "Attributes", "Raises"):
            entries = re.findall(r"(?ms)^(\S[^:\n]*): (.*?)(?=^\S|\Z)", body)
            rows = [(f"`{name}`", " ".join(text.split()).replace("|", r"\|")) for name, text in entries]
            yield table([{"Args": "Argument", "Attributes": "Attribute"}.get(title, title), "Meaning"], rows)
        else:
            yield body if title == "Example" else f"**{title}:** {body}"


def call_of(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return f"`{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}`"


def members(name: str, kind: type) -> Iterator[str]:
    for member, value in vars(kind).items():
        if member.startswith("_") or not (inspect.isfunction(value) or isinstance(value, property)):
            continue
        if value.__doc__:
            yield f"#### {name}.{member}"
            yield from [call_of(member, value)] if callable(value) else []
            yield from docstring(value)


def python() -> Iterator[str]:
    yield "# Python API"
    yield (
        "These names of the `snugfit` package are the whole public interface, with "
        "[`snugfit.compat`](../how-to/trainer.md). `**settings` stands for the [settings](settings.md), as keywords. "
        "The examples use the files and the run of the [quickstart](../quickstart.md)."
    )
    public = {name: getattr(snugfit, name) for name in snugfit.__all__}
    errors = {name: kind for name, kind in public.items() if inspect.isclass(kind) and issubclass(kind, Exception)}
    yield "## Functions"
    for name, function in public.items():
        if not inspect.isclass(function):
            yield from (f"### {name}", call_of(f"snugfit.{name}", function), *docstring(function))
    yield "## Classes"
    for name, kind in public.items():
        if inspect.isclass(kind) and name not in errors:
            yield from (f"### {name}", *docstring(kind), *([] if kind in SETTINGS else members(name, kind)))
    yield "## Errors"
    rows = [(f"`{name}`", f"`{kind.__base__.__name__}`", next(docstring(kind))) for name, kind in errors.items()]
    yield table(["Error", "Subclass of", "Meaning"], [[" ".join(text.split()) for text in row] for row in rows])


def pages() -> dict[Path, str]:
    written = {}
    for page in (commands, settings, python, trainer_arguments):
        title, *parts = filter(None, page())
        text = "\n\n".join([title, "<!-- Generated by: python -m scripts.reference -->", *parts])
        written[FOLDER / f"{page.__name__.replace('_', '-')}.md"] = text + "\n"
    return written


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
