"""Conversations in OpenAI's and ShareGPT's layouts, checked and brought to one form."""

import json
from dataclasses import dataclass, field
from typing import Any

from snugfit.data.table import as_structure, to_text
from snugfit.data.version import is_first_version
from snugfit.errors import DataError, did_you_mean

Turn = dict[str, Any]
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_THINKING_KEYS = ("thinking", "reasoning", "thought")


@dataclass(frozen=True)
class Conversation:
    """Each turn has a `role` and a text `content`.

    An assistant's may have `tool_calls`, `weight` 0, and its reasoning in `reasoning_content` or `thinking`.
    """

    turns: list[Turn]
    tools: list[Any] = field(default_factory=list)

    @classmethod
    def from_text(cls, text: str) -> "Conversation":
        return cls(*json.loads(text))

    def to_text(self) -> str:
        return json.dumps([self.turns, self.tools], ensure_ascii=False)

    def question(self) -> "Conversation":
        """Without its last answer, so that a model can give its own. One of weight 0 is only history, and stays."""
        answered = len(self.turns) > 1 and is_trained(self.turns[-1])
        return Conversation(self.turns[:-1], self.tools) if answered else self


def is_trained(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def holds_turns(cell: Any) -> bool:
    if type(cell) is str and "{" not in cell:
        return False
    listed = as_structure(cell)
    turns = [one.keys() for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    return any(keys >= {"role", "content"} or keys >= {"from", "value"} for keys in turns)


def read_turns(cell: Any, where: str, with_images: bool = False) -> list[Turn]:
    """`with_images`, a user's turn that has any keeps a list of parts: texts, and images with what each was given."""
    listed = as_structure(cell)
    if not listed:
        raise DataError(f"{where}: the conversation is empty. Give it turns, or remove the row.")
    if not isinstance(listed, list) or not all(isinstance(turn, dict) for turn in listed):
        raise DataError(f'{where}: the conversation is not a list of turns like {{"role": "user", "content": "..."}}.')
    return [_turn(turn, f"{where}, turn {number}", with_images) for number, turn in enumerate(listed, 1)]


def read_history(turns: list[Turn], where: str, with_images: bool = False) -> list[Turn]:
    """Turns that a model is only to read. The assistant's may be empty, and none of them is an answer to take away."""

    def as_history(turn: Turn) -> Turn:
        is_answer = (
            isinstance(turn, dict)
            and _ROLES.get(to_text(turn.get("role") or turn.get("from")).strip().lower()) == "assistant"
        )
        is_empty = is_answer and turn.get("content") is None and "value" not in turn
        return turn | {"weight": 0} | ({"content": ""} if is_empty else {}) if is_answer else turn

    return read_turns([*map(as_history, turns)], where, with_images)


def read_tools(cell: Any, where: str) -> list[Any]:
    listed = as_structure(cell) or []
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise DataError(f"{where}: the tools are not a list of objects. Give each tool's JSON schema.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]


def _turn(given: dict[str, Any], where: str, with_images: bool) -> Turn:
    speaker = to_text(given.get("role") or given.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise DataError(
            f"{where}: the role {speaker!r} is unknown.{did_you_mean(speaker, _ROLES)} "
            "Use system, user, assistant or tool."
        )
    content = given["value"] if given.get("content") is None and "value" in given else given.get("content")
    calls = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    if content is None and not calls:
        raise DataError(f"{where}: the turn has no content. Give it one, or remove the turn.")
    if with_images and _ROLES[speaker] == "user" and content and has_images(content):
        return {"role": "user", "content": [_part(part, where) for part in content]}
    turn: Turn = {"role": _ROLES[speaker], "content": _content(content, where)}
    turn |= {key: given[key] for key in ("name", "tool_call_id", "reasoning_content", "weight") if _has(given, key)}
    if thinking := _thinking(given, content):
        turn["thinking"] = thinking
    if calls := as_structure(calls):
        turn["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    elif is_trained(turn) and not turn["content"].strip():
        raise DataError(f"{where}: the assistant's turn is empty, so the target is missing. Fill it in, or remove it.")
    return turn


def has_images(content: Any) -> bool:
    return isinstance(content, list) and any(map(_is_image, content))


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def _part(part: Any, where: str) -> dict[str, str]:
    if not _is_image(part):
        return {"type": "text", "text": _content([part], where)}
    given = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), "")
    return {"type": "image", "image": to_text(given.get("url", given) if isinstance(given, dict) else given)}


def _has(given: dict[str, Any], key: str) -> bool:
    """Parquet gives every turn every key, with nulls."""
    return given.get(key) is not None


def _thinking(given: dict[str, Any], content: Any) -> str:
    """Reasoning under another name than `reasoning_content`, or as parts of the content."""
    named = [given.get(key) for key in _THINKING_KEYS]
    parts = [part["thinking"] for part in content if _is_thinking(part)] if isinstance(content, list) else []
    found = next((text for text in (*named, "".join(parts)) if isinstance(text, str) and text.strip()), "")
    return "" if is_first_version() else found


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("thinking"), str) and part.get("text") is None


def _content(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return to_text(content)
    content = [part for part in content if not _is_thinking(part)]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise DataError(f"{where}: the turn has a part that is not text, such as an image. Give text alone.")
    return "".join(part["text"] for part in content)


def _call(call: Any, where: str) -> dict[str, Any]:
    """Chat templates take the arguments as an object, where OpenAI's files hold them as a string."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    arguments = as_structure(function.get("arguments") or {}) if isinstance(function, dict) else None
    if not (isinstance(function, dict) and function.get("name") and isinstance(arguments, dict)):
        raise DataError(f"{where}: a tool call needs a 'name', and 'arguments' that are a JSON object. Correct it.")
    named = {"id": call["id"]} if _has(call, "id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
