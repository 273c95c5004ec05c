"""A row as its prompt, which is a conversation, and what is compared or rewarded."""

import re
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from snugfit.data.checks.findings import BadRow, Notes
from snugfit.data.conversations import Conversation, Turn, holds_turns, read_history, read_tools
from snugfit.data.schema import Schema
from snugfit.data.table import Cell, Nested, Row, Table, as_structure, as_text, with_types
from snugfit.errors import DataError
from snugfit.tasks.alignment.schema import IMPLICIT, UNPAIRED, verdict_of
from snugfit.tasks.language.reader import PairReader, prompt_of

Answer = list[Turn]
"""The turns that follow the prompt."""
# Anthropic's transcripts, and the data sets that follow them.
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def text_of(answer: Answer) -> str:
    calls = (f"{call['function']}" for turn in answer for call in turn.get("tool_calls", ()))
    return "\n".join([*(turn["content"] for turn in answer), *calls]).strip()


def answered(prompt: str, answer: Answer) -> str:
    conversation = Conversation.from_text(prompt)
    return Conversation([*conversation.turns, *answer], conversation.tools).to_text()


def turns_in(cell: Cell, where: str) -> list[Turn] | None:
    """None for a plain text. An answer may be blank here."""
    listed = [cell] if isinstance(cell, Nested) or as_text(cell).lstrip().startswith("{") else cell
    if holds_turns(cell) or (isinstance(listed, list) and holds_turns([*map(as_structure, listed)])):
        found = as_structure(cell)
        return read_history(found if isinstance(found, list) else [found], where)
    before, *parts = _SPEAKER.split(as_text(cell))
    if before.strip() or parts[:1] != ["Human"]:
        return None
    spoken = zip(parts[::2], parts[1::2], strict=True)
    return read_history([{"role": role, "content": text.strip()} for role, text in spoken], where)


def _as_answer(turns: list[Turn]) -> Answer:
    return [{key: value for key, value in turn.items() if key != "weight"} for turn in turns]


def _as_history(conversation: Conversation) -> Conversation:
    turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in conversation.turns]
    return Conversation(turns, conversation.tools)


class PreferenceReader:
    """The target is the chosen answer and the rejected one. In an unpaired row, one of them is None."""

    def __init__(self, table: Table, schema: Schema, notes: Notes) -> None:
        self.table, self.schema, self.notes = table, schema, notes
        self.prompts = PairReader(table, schema)
        columns = [*self.prompts.texts, *self.prompts.targets]
        self.verdict = columns.pop() if schema.kind == UNPAIRED else None
        self.answers = columns[-1:] if self.verdict else columns[-2:]
        self.has_prompt = schema.kind != IMPLICIT and len(columns) > len(self.answers)

    def read(self, row: Row) -> tuple[tuple[str], tuple[Answer | None, Answer | None]]:
        (number, cells), where = row, self.table.where(row[0])
        prompt, answers = self._parted(row, where)
        if not all(any(turn["role"] == "assistant" for turn in answer) for answer in answers):
            raise DataError(f"{where}: an answer has no assistant turn. Add one, or remove the row.")
        sides: list[Answer | None] = [*map(_as_answer, answers)]
        if self.verdict:
            if (is_good := verdict_of(cells[self.verdict])) is None:
                found = as_text(cells[self.verdict])
                raise BadRow(f"{where}: the label {found!r} is not true or false. Correct it.", "missing-label")
            sides.insert(is_good, None)
        if sides[0] == sides[1]:
            self.notes.add(number, "equal-answers")
        for side, kind in zip(sides, ("blank-chosen", "blank-rejected"), strict=True):
            if side and not text_of(side):
                self.notes.add(number, kind)
        return (_as_history(prompt).to_text(),), (sides[0], sides[1])

    def _parted(self, row: Row, where: str) -> tuple[Conversation, list[Answer]]:
        """Answers that are whole conversations have the prompt in common, whatever another column says."""
        cells = row[1]
        texts, found = zip(
            *((as_text(cells[name]), turns_in(cells[name], where)) for name in self.answers), strict=True
        )
        if all(turns and turns[0]["role"] != "assistant" for turns in found):
            last = min(
                max((n for n, turn in enumerate(own) if turn["role"] == "assistant"), default=0) for own in found
            )
            shared = [*takewhile(lambda place: found[0][place] == found[-1][place], range(last))]
            if last and (not shared or found[0][len(shared)]["role"] != "assistant"):
                raise DataError(f"{where}: the two conversations differ before their answers. Give both one prompt.")
            tools = read_tools(cells.get("tools") or cells.get("functions"), where)
            return Conversation(found[0][: len(shared)], tools), [turns[len(shared) :] for turns in found]
        if self.has_prompt:
            given = (
                turns_in(cells[self.prompts.texts[0]], where) if isinstance(cells[self.prompts.texts[0]], str) else None
            )
            prompt = Conversation(_without_cue(given)) if given and _is_transcript(row, self.prompts) else None
            answers = [turns or [_said(text)] for turns, text in zip(found, texts, strict=True)]
            return prompt or self.prompts.conversation(row), answers
        if any(found) or self.verdict:
            raise DataError(f"{where}: there is an answer and no prompt. Name the prompt's column with --text.")
        start = re.sub(r"\S*$", "", commonprefix(texts))  # noqa: RUF071  These are texts, not paths.
        return Conversation([{"role": "user", "content": start.strip()}]), [[_said(one[len(start) :])] for one in texts]


def _is_transcript(row: Row, prompts: PairReader) -> bool:
    return len(prompts.texts) == 1 and not prompts.schema.prompt and not holds_turns(row[1][prompts.texts[0]])


def _without_cue(turns: list[Turn]) -> list[Turn]:
    """A transcript that is a prompt ends with the assistant's name."""
    return turns[:-1] if turns[-1]["role"] == "assistant" and not turns[-1]["content"] else turns


def _said(text: str) -> Turn:
    return {"role": "assistant", "content": text.strip()}


class PromptReader:
    """The target is what a reward function gets of the row: its prompt as a text or as turns, and the other columns."""

    def __init__(self, table: Table, schema: Schema) -> None:
        self.schema, self.prompts = schema, PairReader(table, schema)

    def read(self, row: Row) -> tuple[tuple[str], tuple[Any, dict[str, Any]]]:
        cells, texts = row[1], self.prompts.texts
        conversation = self.prompts.conversation(row).question()
        if not text_of(conversation.turns):
            raise DataError(f"{self.prompts.table.where(row[0])}: the prompt is empty. Fill it in, or remove the row.")
        is_text = bool(self.schema.prompt) or not holds_turns(cells[texts[0]])
        given = prompt_of(self.schema, [as_text(cells[name]) for name in texts]) if is_text else conversation.turns
        typed = with_types(cells)
        return (_as_history(conversation).to_text(),), (given, {name: typed[name] for name in self.prompts.targets})
