"""Prompt templates: `{column}` stands for a row's cell, and a doubled brace for a brace."""

import re
from collections.abc import Callable, Sequence

from snugfit.errors import SettingsError, listing

_PART = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+)\}")


def columns_in(template: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in _PART.finditer(template) if match[1]))


def fill(template: str, cell: Callable[[str], str]) -> str:
    """In one pass, so that braces in a cell stay text."""
    return _PART.sub(lambda match: cell(match[1]) if match[1] else match[0][0], template)


def naming(columns: Sequence[str]) -> str:
    """T5's way to give several texts: `question: ... context: ...`."""
    return " ".join(f"{column}: {{{column}}}" for column in columns)


def prompted_columns(prompt: str | None, text: Sequence[str] | None) -> Sequence[str]:
    """With a prompt, the text columns are those that it names, or stand for them in order."""
    if prompt is None:
        return text or ()
    named = columns_in(prompt)
    if not named:
        raise SettingsError("--prompt names no column. Put one in braces, as in 'summarize: {text}'.")
    if text and len(text) != len(named):
        raise SettingsError(
            f"--prompt uses the columns {listing(named)}, but --text gives the columns {listing(text)}. Leave --text "
            "out."
        )
    return text if text and set(text) != set(named) else named
