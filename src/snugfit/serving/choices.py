"""One answer to a chat request in OpenAI's form, whole or in the chunks of a stream."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from snugfit.serving.service import Listener
from snugfit.tasks.language.chat_replies import Reply, ReplyFormat


@dataclass
class Choice:
    """With no `form`, the text is all content. `tools` are the names that it may call."""

    index: int
    listener: Listener
    form: ReplyFormat | None
    tools: list[str]
    reasoning_format: str
    has_logprobs: bool
    _text: str = ""
    _sent: Reply = field(default_factory=lambda: Reply("", "", []))
    _sent_logprobs: int = 0

    def whole(self, prediction: dict[str, Any]) -> dict[str, Any]:
        reply = self._reply(prediction["text"], is_whole=True)
        message: dict[str, Any] = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        message |= {"tool_calls": _calls(reply)} if reply.calls else {}
        ending = {"finish_reason": _reason(reply, prediction)}
        return {"index": self.index, "message": message} | ending | self._logprobs(len(self.listener.logprobs))

    def opening(self) -> dict[str, Any]:
        return self._chunk({"role": "assistant", "content": ""})

    def grown(self, text: str, logprobs: int) -> dict[str, Any] | None:
        """By this text, and to so many tokens."""
        self._text += text
        delta = self._delta(self._reply(self._text, is_whole=False))
        return self._chunk(delta) | self._logprobs(logprobs) if delta else None

    def closing(self, prediction: dict[str, Any]) -> Iterator[dict[str, Any]]:
        reply, count = self._reply(prediction["text"], is_whole=True), len(self.listener.logprobs)
        delta = self._delta(reply)
        delta |= {"tool_calls": [call | {"index": n} for n, call in enumerate(_calls(reply))]} if reply.calls else {}
        if delta or count > self._sent_logprobs:
            yield self._chunk(delta) | self._logprobs(count)
        yield self._chunk({}) | {"finish_reason": _reason(reply, prediction)}

    def _reply(self, text: str, *, is_whole: bool) -> Reply:
        if not self.form:
            return Reply("", text, [])
        reply = self.form.parse(text, self.tools, is_whole=is_whole)
        if self.reasoning_format != "deepseek" and not self.tools:
            reply = replace(reply, content=text)
        return replace(reply, reasoning="") if self.reasoning_format == "none" else reply

    def _delta(self, reply: Reply) -> dict[str, Any]:
        reasoning, content = reply.reasoning[len(self._sent.reasoning) :], reply.content[len(self._sent.content) :]
        self._sent = Reply(self._sent.reasoning + reasoning, self._sent.content + content, [])
        return {name: text for name, text in (("reasoning_content", reasoning), ("content", content)) if text}

    def _chunk(self, delta: dict[str, Any]) -> dict[str, Any]:
        return {"index": self.index, "delta": delta, "finish_reason": None}

    def _logprobs(self, count: int) -> dict[str, Any]:
        new, self._sent_logprobs = self.listener.logprobs[self._sent_logprobs : count], count
        return {"logprobs": {"content": new}} if self.has_logprobs else {}


def _calls(reply: Reply) -> list[dict[str, Any]]:
    """Mistral's template takes only ids of nine letters and digits."""
    functions = (call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in reply.calls)
    return [{"id": secrets.token_hex(5)[:9], "type": "function", "function": function} for function in functions]


def _reason(reply: Reply, prediction: dict[str, Any]) -> str:
    return "tool_calls" if reply.calls and prediction["finish_reason"] == "stop" else prediction["finish_reason"]
