"""A chat template, rendered by jinja2 with what transformers gives it."""

import json
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """The tag that marks an assistant's text. It changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def render(template: str, turns: list[dict[str, Any]], **variables: Any) -> str:
    return _compiled(template).render(messages=[*map(_message, turns)], documents=None, **variables)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """Templates differ in their name for the reasoning."""
    turn = {name: value for name, value in turn.items() if value is not None}
    given = [turn[name] for name in ("reasoning_content", "thinking", "reasoning") if name in turn]
    return {"thinking": given[0], **turn, "reasoning_content": given[0]} if given else turn


@cache
def _compiled(template: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return jinja.from_string(template)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """jinja2's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
