"""A row in any of TRL's layouts, as token ids and labels."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from snugfit.compat.sft.turns import TurnFinder, has_markers
from snugfit.compat.unpadding import IGNORED
from snugfit.data.conversations import Turn
from snugfit.errors import DataError, SettingsError, listing

Row = Mapping[str, Any]
MASKS = ("completion_mask", "assistant_masks")
_SHAREGPT = {"from": "role", "value": "content"}


def turns_of(row: Row) -> list[Turn]:
    """None unless the row is a conversation."""
    names = ("prompt", "completion") if is_pair(row) else ("messages" if "messages" in row else "conversations",)
    return [turn for name in names if isinstance(row.get(name), list) for turn in _turns(row[name], name)]


def is_pair(row: Row) -> bool:
    return "prompt" in row and "completion" in row


def _turns(cell: Any, name: str) -> list[Turn]:
    if not (isinstance(cell, list) and cell and all(isinstance(turn, dict) for turn in cell)):
        raise DataError(f'A row\'s {name!r} is not a list of turns like {{"role": "user", "content": "..."}}.')
    return [{_SHAREGPT.get(key, key): value for key, value in turn.items()} for turn in cell]


def of_one_row(formatter: Callable[[Any], Any], row: Row) -> Callable[[Any], Any]:
    """TRL once gave `formatting_func` a batch of rows, and took a list of texts."""

    def in_a_batch(row: Row) -> Any:
        (text,) = formatter({name: [value] for name, value in row.items()})
        return text

    try:
        return in_a_batch if isinstance(formatter(row), list) else formatter
    except IndexError:
        return in_a_batch


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Any
    text_field: str
    formatter: Callable[[Any], Any] | None
    completion_only: bool
    assistant_only: bool

    def __call__(self, row: Row) -> tuple[list[int], list[int]]:
        found = row if "input_ids" in row else self._tokenized(row)
        ids = list(found["input_ids"])
        if "labels" in found:
            labels = found["labels"]
            if not isinstance(labels, list) or len(labels) != len(ids):
                raise DataError("A row's labels and input_ids differ in length. Give a label, or -100, for each token.")
            return ids, labels
        masks = [found[name] for name in MASKS[not self.completion_only :] if name in found]
        if any(len(mask) != len(ids) for mask in masks):
            raise DataError("A row's mask and input_ids differ in length. Give a 0 or a 1 for each token.")
        return ids, [token if all(kept) else IGNORED for token, *kept in zip(ids, *masks, strict=True)]

    def _tokenized(self, row: Row) -> Row:
        if self.formatter:
            return {"input_ids": self._ids(self._ended(self.formatter(row), "What formatting_func returns"))}
        if is_pair(row):
            return self._pair(row)
        if turns := turns_of(row):
            return self._conversation(turns, row)
        if self.text_field not in row:
            raise DataError(
                f"The rows have the columns {listing(row)}. Give them {self.text_field!r}, 'messages', 'prompt' and "
                "'completion', or 'input_ids'; or give dataset_text_field or formatting_func."
            )
        return {"input_ids": self._ids(self._ended(row[self.text_field], f"A row's {self.text_field!r}"))}

    def _pair(self, row: Row) -> Row:
        """A token that spans the prompt's end belongs to the completion."""
        prompt, completion = row["prompt"], row["completion"]
        if isinstance(prompt, str):
            asked = self._ids(prompt)
            found = {"input_ids": self._ids(prompt + self._ended(completion, "The completion of a text prompt"))}
        else:
            turns = _turns(prompt, "prompt")
            asked = self._chat(turns, row, add_generation_prompt=True)["input_ids"]
            found = self._conversation(turns + _turns(completion, "completion"), row)
        shared = len(list(takewhile(bool, map(int.__eq__, asked, found["input_ids"]))))
        return found | {"completion_mask": [place >= shared for place in range(len(found["input_ids"]))]}

    def _conversation(self, turns: list[Turn], row: Row) -> dict[str, Any]:
        if not self.assistant_only:
            return {"input_ids": self._chat(turns, row)["input_ids"]}
        if self._finder:
            ids, mask = self._finder.tokens(turns, _template_options(row))
        else:
            found = self._chat(turns, row, return_assistant_tokens_mask=True)
            ids, mask = found["input_ids"], found["assistant_masks"]
        if not any(mask):
            roles = listing(dict.fromkeys(turn.get("role") for turn in turns))
            raise DataError(
                f"With assistant_only_loss, a row with the roles {roles} has no target. "
                "Give each row a turn with the role 'assistant'."
            )
        return {"input_ids": ids, "assistant_masks": mask}

    @cached_property
    def _finder(self) -> TurnFinder | None:
        return None if has_markers(self.tokenizer) else TurnFinder(self.tokenizer)

    def _chat(self, turns: list[Turn], row: Row, **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(turns, return_dict=True, **_template_options(row), **options)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, verbose=False)["input_ids"]

    def _ended(self, text: Any, what: str) -> str:
        if not isinstance(text, str):
            raise DataError(f"{what} must be a string, not {type(text).__name__}. Correct it, or remove the row.")
        if not (end := self.tokenizer.eos_token):
            raise SettingsError("The tokenizer has no token with which to end a text. Give eos_token.")
        return text if text.endswith(end) else text + end


def _template_options(row: Row) -> dict[str, Any]:
    tools = json.loads(given) if isinstance(given := row.get("tools") or None, str) else given
    return {"tools": tools or None, **(row.get("chat_template_kwargs") or {})}
