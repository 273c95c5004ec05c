"""A conversation as the model's chat template writes it, and which characters are the assistant's.

The template needs no markers. A turn is found by writing the conversation again with a stand-in for that turn.
"""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from snugfit.data.checks.findings import warn
from snugfit.data.conversations import Conversation, Turn, is_trained
from snugfit.data.store.literals import MARK, Literals, unescape
from snugfit.errors import DataError, ModelError
from snugfit.tasks.language.chat_reasoning import Reasoning

log = logging.getLogger(__name__)
Span = tuple[int, int]
STAND_IN = "\ue000turn\ue001"
# The characters that mark the end of the turns before an answer.
_CUE = 8
_CALL = {"id": "call00000", "type": "function", "function": {"name": "probe_tool", "arguments": {}}}
_OFFERED = {
    "type": "function",
    "function": {"name": "probe_offer", "description": "", "parameters": {"type": "object", "properties": {}}},
}
ASKED, ANSWERED = {"role": "user", "content": "?"}, {"role": "assistant", "content": STAND_IN}
CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_SPELT_MARK = ascii(MARK)[1:-1]
# It needs no new token, so a base model's embedding stays as it is.
_PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'Tools:\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize }}{{ ':\\n' }}{{ message.content or '' }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- END if message.role == 'assistant' else '' }}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""


@dataclass(frozen=True)
class Rendered:
    """A text, and each trained turn in it up to and with its stop token."""

    text: str
    spans: list[Span]


class ChatFormat:
    """By itself, it gives the texts of `data_version` 1. `TurnFormat` gives today's."""

    def __init__(self, tokenizer: Any, end: str) -> None:
        self.tokenizer = tokenizer
        self.end = end

    def provide_template(self, opening: str) -> None:
        """Give a model that has none the plain one. The tokenizer saves it."""
        if not self.tokenizer.chat_template:
            start = f"{{{{- {opening!r} }}}}\n" if opening else ""
            self.tokenizer.chat_template = start + _PLAIN_TEMPLATE.replace("END", repr(self.end))
            example = self._write([{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}], [])
            log.info(f"Chat:    the model has no chat template, so it gets this one: {example!r}")

    @cached_property
    def literals(self) -> Literals:
        return Literals()

    @cached_property
    def reasoning(self) -> Reasoning:
        return Reasoning(self._tried([ASKED], ask=True), lambda turn: self._tried([ASKED, ANSWERED | turn]))

    @cached_property
    def stops(self) -> list[str]:
        return [self.stop]

    @cached_property
    def stop(self) -> str:
        """The token with which the template ends an assistant's turn or, if it has none, the end of a text."""
        try:
            _, found, after = self._write([ASKED, ANSWERED], []).partition(STAND_IN)
        except (TemplateError, TypeError) as error:
            raise ModelError(f"The model's chat template fails ({error}). Choose another --model.") from None
        if not found:
            raise ModelError("The model's chat template leaves out what the assistant says. Choose another --model.")
        marks = [
            token for token in self.tokenizer.get_added_vocab() if token.strip() and after.lstrip().startswith(token)
        ]
        return max(marks, key=len, default=self.end)

    def question(self, conversation: Conversation, where: str) -> str:
        return self._asked(self._suited(conversation), where)

    def answered(self, conversation: Conversation, where: str) -> list[Rendered]:
        """The whole conversation comes first."""
        return [Rendered(*self._answered(self._suited(conversation), where))]

    def whole(self, conversation: Conversation, where: str) -> str:
        """As the template writes it for a model that only reads it."""
        return self._checked(self._suited(conversation), where, ask=False)

    def sample_call(self) -> str:
        """What the model writes to call a tool named probe_tool."""
        rendered = self.answered(Conversation([ASKED, CALLED], [_OFFERED]), "A tool call")[0]
        return unescape(rendered.text[slice(*rendered.spans[-1])])

    def lost(self, conversation: Conversation, texts: list[Rendered]) -> tuple[bool, bool]:
        """Whether these lack any reasoning that is to be trained, and any other text but a tool's."""
        trained = unescape("".join(one.text[start:end] for one in texts for start, end in one.spans))
        whole, turns = unescape(texts[0].text), [(turn, self.reasoning.of(turn)) for turn in conversation.turns]
        return (
            any(thought.text not in trained for turn, thought in turns if is_trained(turn)),
            any(thought.answer.strip() not in whole for turn, thought in turns if turn["role"] != "tool"),
        )

    def _asked(self, conversation: Conversation, where: str) -> str:
        text = self._checked(conversation, where, ask=True)
        for turn in conversation.turns:
            if turn["role"] in ("system", "user") and turn["content"].strip()[:40] not in text:
                log.warning(f"The model's chat template changes or leaves out {turn['role']} turns.")
        return text

    def _answered(self, conversation: Conversation, where: str) -> tuple[str, list[Span]]:
        text = self._checked(conversation, where, ask=False)
        found = [
            self._find(text, conversation, n, where) for n, turn in enumerate(conversation.turns) if is_trained(turn)
        ]
        spans, added = [], 0
        for number, (start, end) in enumerate(found, 1):
            start, end = start + added, end + added
            closed = self._closed(text, end, is_last=number == len(found))
            if closed is None:
                text, added, closed = text[:end] + self.stop + text[end:], added + len(self.stop), end + len(self.stop)
            spans.append((start, closed))
        return text, spans

    def _closed(self, text: str, end: int, *, is_last: bool) -> int | None:
        """Where the token ends with which the template closes an answer, if there is one."""
        after = text[end:].lstrip()
        return len(text) - len(after) + len(self.stop) if after.startswith(self.stop) else None

    def _cue(self, conversation: Conversation, number: int, where: str) -> str:
        """What the model reads at inference before it generates this turn."""
        return self._checked(Conversation(conversation.turns[:number], conversation.tools), where, ask=True)

    def _find(self, text: str, conversation: Conversation, number: int, where: str) -> Span:
        turns = conversation.turns
        try:
            before, found, after = self._with(conversation, number, ANSWERED, where)
        except DataError:
            if "tool_calls" not in turns[number]:
                raise
            return self._find_call(text, conversation, number, where)
        if not found:
            raise DataError(
                f"{where}: the chat template leaves out turn {number + 1}. Give that turn a row of its own."
            )
        start = _in_common(before, text)
        if number:
            # What a template writes after its own cue, such as an empty thought, the model must write too.
            cue = self._cue(conversation, number, where)
            start = len(cue) if text.startswith(cue) and len(cue) < start else start
        if text.endswith(after):
            return start, len(text) - len(after)
        stop = text.find(self.stop, start)
        return start, stop if stop >= 0 else len(text) - _in_common(after[::-1], text[::-1])

    def _find_call(self, text: str, conversation: Conversation, number: int, where: str) -> Span:
        """Where a template takes no plain answer before a tool's result, the stand-in is the tool's name."""
        turn = conversation.turns[number]
        calls = [{**call, "function": {**call["function"], "name": STAND_IN}} for call in turn["tool_calls"]]
        inside = len(self._with(conversation, number, {**turn, "tool_calls": calls}, where)[0])
        cue = self._cue(conversation, number, where)[-_CUE:]
        start, stop = text.rfind(cue, 0, inside), text.find(self.stop, inside)
        if min(start, stop) < 0:
            raise DataError(
                f"{where}: cannot find where turn {number + 1} is in the chat template's output. Choose another "
                "--model."
            )
        return start + len(cue), stop

    def _with(self, conversation: Conversation, number: int, turn: Turn, where: str) -> tuple[str, str, str]:
        """The text with another turn in that place, parted at the stand-in."""
        turns = [*conversation.turns[:number], turn, *conversation.turns[number + 1 :]]
        return self._checked(Conversation(turns, conversation.tools), where, ask=False).partition(STAND_IN)

    def _write(self, turns: list[Turn], tools: list[Any], ask: bool = False) -> str:
        """A template may write a call's arguments in ASCII, which spells out the marks in them."""
        text = self.tokenizer.apply_chat_template(turns, tools=tools or None, tokenize=False, add_generation_prompt=ask)
        return text.replace(_SPELT_MARK, MARK)

    def _tried(self, turns: list[Turn], ask: bool = False) -> str:
        """Nothing, if the template refuses them."""
        try:
            return self._write(turns, [], ask)
        except (TemplateError, TypeError):
            return ""

    def _checked(self, conversation: Conversation, where: str, ask: bool) -> str:
        try:
            return self._write(conversation.turns, conversation.tools, ask)
        except (TemplateError, TypeError) as error:
            raise DataError(
                f"{where}: the model's chat template refuses the conversation ({error}). "
                "Correct its turns, or choose another --model."
            ) from None

    @cached_property
    def _knows_tools(self) -> bool:
        result = {"role": "tool", "content": "probe_result", "tool_call_id": _CALL["id"]}
        turns: list[Any] = [ASKED, CALLED, result, {"role": "assistant", "content": "!"}]
        try:
            text, spans = self._answered(Conversation(turns, [_OFFERED]), "")
        except DataError:
            text, spans = "", []
        trained = "".join(text[start:end] for start, end in spans)
        is_written = "probe_offer" in text and "probe_result" in text
        if not (knows := is_written and "probe_tool" in trained and "probe_result" not in trained):
            warn(
                "tools-as-text",
                0,
                "The model's chat template cannot be used to train tool calls, so they are written as plain text: "
                "the list of tools in the first turn, <tool_call> in assistant turns, and <tool_response> in user "
                "turns.",
            )
        return knows

    def _suited(self, conversation: Conversation) -> Conversation:
        turns = [{key: value for key, value in turn.items() if key != "thinking"} for turn in conversation.turns]
        return self._with_tools(Conversation(turns, conversation.tools))

    def _with_tools(self, conversation: Conversation) -> Conversation:
        has_tools = conversation.tools or any("tool_calls" in t or t["role"] == "tool" for t in conversation.turns)
        return _without_tools(conversation) if has_tools and not self._knows_tools else conversation


def _without_tools(conversation: Conversation) -> Conversation:
    turns: list[Turn] = []
    for number, turn in enumerate(conversation.turns):
        if turn["role"] != "tool":
            calls = "".join(f"<tool_call>{_json(call['function'])}</tool_call>" for call in turn.get("tool_calls", ()))
            turns.append({"role": turn["role"], "content": turn["content"] + calls, "weight": turn.get("weight")})
            turns[-1] |= {"thinking": turn["thinking"]} if "thinking" in turn else {}
            continue
        if not number or conversation.turns[number - 1]["role"] != "tool":
            turns.append({"role": "user", "content": ""})
        turns[-1]["content"] += f"<tool_response>{turn['content']}</tool_response>"
    if conversation.tools:
        turns[0]["content"] = "\n".join(["Tools:", *map(_json, conversation.tools), turns[0]["content"]])
    return Conversation(turns)


def _in_common(one: str, other: str) -> int:
    """The length of the start that they share."""
    if other.startswith(one):
        return len(one)
    return next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
