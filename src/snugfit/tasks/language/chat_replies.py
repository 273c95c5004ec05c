"""A generated answer, parted into its reasoning, its text and its tool calls. The chat template shows how they look."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from snugfit.tasks.language.chat_format import ChatFormat

_ARGUMENTS = ("arguments", "parameters")
# A model has one or two tries at JSON in an answer. Parsing from each brace of a long one takes quadratic time.
_MOST_TRIES = 200


@dataclass(frozen=True)
class Reply:
    """Each of the `calls` has a `name`, and `arguments` as an object."""

    reasoning: str
    content: str
    calls: list[dict[str, Any]]


@dataclass(frozen=True)
class ReplyFormat:
    """`tags` enclose reasoning, and if it `is_opened`, the prompt has written the first.

    `around_call` is the text before a tool call's JSON and after it, or None if the template writes calls otherwise.
    """

    tags: tuple[str, str]
    is_opened: bool
    around_call: tuple[str, str] | None

    @classmethod
    def of(cls, chat: ChatFormat, has_tools: bool) -> "ReplyFormat":
        tokenizer, reasoning = chat.tokenizer, chat.reasoning
        ids = tokenizer(chat.sample_call() if has_tools else "", add_special_tokens=False)["input_ids"]
        text = tokenizer.decode(ids, skip_special_tokens=True).rpartition(reasoning.tags[1])[2]
        found = [(text[:start].strip(), text[end:].strip()) for start, end, _ in _calls(text, ["probe_tool"])]
        return cls(reasoning.tags, reasoning.is_opened, found[0] if found else None)

    def parse(self, text: str, tools: Collection[str], *, is_whole: bool) -> Reply:
        """Of a text that is still growing, what may turn out to be a tag or a call is held back."""
        (opening, closing), reasoning = self.tags, ""
        if not (is_whole or self.is_opened) and opening.startswith(text):
            return Reply("", "", [])
        if self.is_opened or text.startswith(opening):
            reasoning, found, text = text.removeprefix(opening).partition(closing)
            reasoning, text = (reasoning if found or is_whole else _before(reasoning, closing)).strip(), text.lstrip()
        if not (tools and self.around_call):
            return Reply(reasoning, text, [])
        before, after = self.around_call
        held = _before(_before(text, before), "{").rstrip()
        calls = _calls(text, tools) if is_whole else []
        if not calls:
            return Reply(reasoning, text if is_whole else held, [])
        content = text[: calls[0][0]].rstrip().removesuffix(before).rstrip()
        rest = text[calls[-1][1] :].strip().removeprefix(after).strip()
        return Reply(reasoning, f"{content}\n{rest}" if content and rest else content or rest, [c for *_, c in calls])


def _before(text: str, marker: str) -> str:
    """Up to the marker, or to a start of it at the end."""
    if not marker or marker in text:
        return text.partition(marker)[0] if marker else text
    return text[: len(text) - max(size for size in range(len(marker)) if text.endswith(marker[:size]))]


def _calls(text: str, tools: Collection[str]) -> list[tuple[int, int, dict[str, Any]]]:
    """The JSON objects that call one of these tools, with where each starts and ends."""
    found: list[tuple[int, int, dict[str, Any]]] = []
    for start in [brace.start() for brace in re.finditer(r'\{\s*"', text)][:_MOST_TRIES]:
        if found and start < found[-1][1]:
            continue
        try:
            call, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        arguments = next((call[key] for key in _ARGUMENTS if key in call), None)
        if isinstance(call.get("name"), str) and call["name"] in tools and isinstance(arguments, dict):
            found.append((start, end, {"name": call["name"], "arguments": arguments}))
    return found
