"""The assistant's tokens, under a chat template that does not mark them."""

import re
from functools import cached_property
from typing import Any

from snugfit.data.conversations import Conversation, Turn
from snugfit.data.store.literals import any_of
from snugfit.tasks.language.chat_format import ChatFormat, Span


def has_markers(tokenizer: Any) -> bool:
    return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", tokenizer.get_chat_template()))


class TurnFinder(ChatFormat):
    """It changes nothing in the template's text, but for adding a stop token to a last turn that has none."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, tokenizer.eos_token or "")
        self.options: dict[str, Any] = {}

    def tokens(self, turns: list[Turn], options: dict[str, Any]) -> tuple[list[int], list[bool]]:
        """The ids, and whether each is the assistant's. `options` are for the template."""
        self.options = options
        text, spans = self._spans(turns)
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        mask = [any(first < end and last > start for start, end in spans) for first, last in found["offset_mapping"]]
        return found["input_ids"], mask

    def _write(self, turns: list[Turn], tools: list[Any], ask: bool = False) -> str:
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask, **self.options)

    def _spans(self, turns: list[Turn]) -> tuple[str, list[Span]]:
        """As in TRL's templates, a turn has its stop token and the line break after it."""
        conversation = Conversation([{key: part for key, part in turn.items() if part is not None} for turn in turns])
        text, spans = self._checked(conversation, "A row", ask=False), []
        for number in (number for number, turn in enumerate(turns) if turn.get("role") == "assistant"):
            start, end = self._find(text, conversation, number, "A row")
            if end == len(text) and not text.rstrip().endswith(self.stop):
                text += self.stop
            end = self._after_marker(text, end)
            spans.append((start, end + text.startswith("\n", end)))
        return text, spans

    def _after_marker(self, text: str, end: int) -> int:
        """A template may end its last turn with one token, and the others with another."""
        found = self._markers.match(text, len(text) - len(text[end:].lstrip()))
        return found.end() if found else end

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return any_of(token for token in self.tokenizer.get_added_vocab() if token.strip())
