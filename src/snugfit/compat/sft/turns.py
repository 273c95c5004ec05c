"""The assistant's tokens, under a chat template that does not mark them."""

import re
from typing import Any

from snugfit.data.conversations import Conversation, Turn
from snugfit.tasks.language.chat_format import ChatFormat, Span


def has_markers(tokenizer: Any) -> bool:
    return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", tokenizer.get_chat_template()))


class _AsWritten(ChatFormat):
    """It changes nothing in the template's text."""

    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        super().__init__(tokenizer, tokenizer.eos_token or "")
        self.options = options

    def _write(self, turns: list[Turn], tools: list[Any], ask: bool = False) -> str:
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask, **self.options)

    def spans(self, turns: list[Turn]) -> tuple[str, list[Span]]:
        """As in TRL's templates, a turn has its stop token and the line break after it."""
        conversation = Conversation([{key: part for key, part in turn.items() if part is not None} for turn in turns])
        text, spans = self._checked(conversation, "A row", ask=False), []
        for number in (number for number, turn in enumerate(turns) if turn.get("role") == "assistant"):
            start, end = self._find(text, conversation, number, "A row")
            end = self._closed(text, end, is_last=False) or end
            spans.append((start, end + text.startswith("\n", end)))
        return text, spans


def assistant_tokens(tokenizer: Any, turns: list[Turn], options: dict[str, Any]) -> tuple[list[int], list[bool]]:
    text, spans = _AsWritten(tokenizer, options).spans(turns)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    mask = [any(first < end and last > start for start, end in spans) for first, last in found["offset_mapping"]]
    return found["input_ids"], mask
