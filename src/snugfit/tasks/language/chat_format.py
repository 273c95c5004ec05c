"""A conversation as the model's chat template writes it, and which characters are the assistant's.

The template needs no markers. A turn is found by writing the conversation again with a stand-in for that turn.
"""

import json
import logging
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from snugfit.data.conversations import Conversation, Turn, is_trained
from snugfit.errors import DataError, ModelError

log = logging.getLogger(__name__)
Span = tuple[int, int]
_STAND_IN = "\ue000turn\ue001"
# The characters that mark the end of the turns before an answer.
_CUE = 8
_CALL = {"id": "call00000", "type": "function", "function": {"name": "probe_tool", "arguments": {}}}
_ASKED, _ANSWERED = {"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}
# It needs no new token, so a base model's embedding stays as it is.
_PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'Tools:\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize }}{{ ':\\n' }}{{ message.content or '' }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- END if message.role == 'assistant' else '' }}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""


class ChatFormat:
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
    def stop(self) -> str:
        """The token with which the template ends an assistant's turn or, if it has none, the end of a text."""
        try:
            _, found, after = self._write([_ASKED, _ANSWERED], []).partition(_STAND_IN)
        except (TemplateError, TypeError) as error:
            raise ModelError(f"The model's chat template fails ({error}). Choose another --model.") from None
        if not found:
            raise ModelError("The model's chat template leaves out what the assistant says. Choose another --model.")
        marks = [
            token for token in self.tokenizer.get_added_vocab() if token.strip() and after.lstrip().startswith(token)
        ]
        return max(marks, key=len, default=self.end)

    def question(self, conversation: Conversation, where: str) -> str:
        return self._checked(self._suited(conversation), where, ask=True)

    def answered(self, conversation: Conversation, where: str) -> tuple[str, list[Span]]:
        """The whole text, and each trained turn in it up to and with its stop token."""
        return self._answered(self._suited(conversation), where)

    def _answered(self, conversation: Conversation, where: str) -> tuple[str, list[Span]]:
        text = self._checked(conversation, where, ask=False)
        found = [
            self._find(text, conversation, n, where) for n, turn in enumerate(conversation.turns) if is_trained(turn)
        ]
        spans, added = [], 0
        for start, end in found:
            start, end = start + added, end + added
            after = text[end:].lstrip()
            if after.startswith(self.stop):
                end = len(text) - len(after)
            else:
                text, added = text[:end] + self.stop + text[end:], added + len(self.stop)
            spans.append((start, end + len(self.stop)))
        return text, spans

    def _find(self, text: str, conversation: Conversation, number: int, where: str) -> Span:
        turns, tools = conversation.turns, conversation.tools
        try:
            before, found, after = self._with(conversation, number, _ANSWERED, where)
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
            cue = self._checked(Conversation(turns[:number], tools), where, ask=True)
            start = len(cue) if text.startswith(cue) and len(cue) < start else start
        if text.endswith(after):
            return start, len(text) - len(after)
        stop = text.find(self.stop, start)
        return start, stop if stop >= 0 else len(text) - _in_common(after[::-1], text[::-1])

    def _find_call(self, text: str, conversation: Conversation, number: int, where: str) -> Span:
        """Where a template takes no plain answer before a tool's result, the stand-in is the tool's name."""
        turn = conversation.turns[number]
        calls = [{**call, "function": {**call["function"], "name": _STAND_IN}} for call in turn["tool_calls"]]
        inside = len(self._with(conversation, number, {**turn, "tool_calls": calls}, where)[0])
        cue = self._checked(Conversation(conversation.turns[:number], conversation.tools), where, ask=True)[-_CUE:]
        start, stop = text.rfind(cue, 0, inside), text.find(self.stop, inside)
        if min(start, stop) < 0:
            raise DataError(f"{where}: the chat template hides where turn {number + 1} is. Choose another --model.")
        return start + len(cue), stop

    def _with(self, conversation: Conversation, number: int, turn: Turn, where: str) -> tuple[str, str, str]:
        """The text with another turn in that place, parted at the stand-in."""
        turns = [*conversation.turns[:number], turn, *conversation.turns[number + 1 :]]
        return self._checked(Conversation(turns, conversation.tools), where, ask=False).partition(_STAND_IN)

    def _write(self, turns: list[Turn], tools: list[Any], ask: bool = False) -> str:
        return self.tokenizer.apply_chat_template(turns, tools=tools or None, tokenize=False, add_generation_prompt=ask)

    def _checked(self, conversation: Conversation, where: str, ask: bool) -> str:
        try:
            text = self._write(conversation.turns, conversation.tools, ask)
        except (TemplateError, TypeError) as error:
            raise DataError(
                f"{where}: the model's chat template refuses the conversation ({error}). "
                "Correct its turns, or choose another --model."
            ) from None
        for turn in conversation.turns:
            if turn["role"] in ("system", "user") and turn["content"].strip()[:40] not in text:
                log.warning(f"The model's chat template changes or leaves out {turn['role']} turns.")
        return text

    @cached_property
    def _knows_tools(self) -> bool:
        called = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": "probe_result", "tool_call_id": _CALL["id"]}
        offered = {"name": "probe_offer", "description": "", "parameters": {"type": "object", "properties": {}}}
        turns: list[Any] = [_ASKED, called, result, {"role": "assistant", "content": "!"}]
        try:
            text, spans = self._answered(Conversation(turns, [{"type": "function", "function": offered}]), "")
        except DataError:
            text, spans = "", []
        trained = "".join(text[start:end] for start, end in spans)
        is_written = "probe_offer" in text and "probe_result" in text
        if not (knows := is_written and "probe_tool" in trained and "probe_result" not in trained):
            log.warning(
                "The model's chat template has no place for tools that can be trained on, so they go in the text: "
                "the list in the first turn, <tool_call> in the assistant's, and <tool_response> in the user's."
            )
        return knows

    def _suited(self, conversation: Conversation) -> Conversation:
        has_tools = conversation.tools or any("tool_calls" in t or t["role"] == "tool" for t in conversation.turns)
        return _without_tools(conversation) if has_tools and not self._knows_tools else conversation


def _without_tools(conversation: Conversation) -> Conversation:
    turns: list[Turn] = []
    for number, turn in enumerate(conversation.turns):
        if turn["role"] != "tool":
            calls = "".join(f"<tool_call>{_json(call['function'])}</tool_call>" for call in turn.get("tool_calls", ()))
            turns.append({"role": turn["role"], "content": turn["content"] + calls, "weight": turn.get("weight")})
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
