"""A row of a language task as one text, which the model is given, and the references for its output."""

from collections.abc import Sequence

from snugfit.data.checks.findings import BadRow
from snugfit.data.conversations import Conversation, Turn, holds_turns, is_trained, read_tools, read_turns
from snugfit.data.schema import Schema, prompts
from snugfit.data.schema.names import CONVERSATION_NAMES
from snugfit.data.table import Cell, Nested, Row, Table, as_structure, as_text, to_text
from snugfit.errors import DataError

UNANSWERABLE = "unanswerable"


def references_in(cell: Cell) -> list[str] | None:
    """None for SQuAD's empty list of answers, which marks a question as unanswerable."""
    if isinstance(cell, str) and not (isinstance(cell, Nested) or "answer_start" in cell):
        return [cell] if cell.strip() else []
    found = as_structure(cell)
    if isinstance(found, dict) and isinstance(found.get("text"), list):
        return [to_text(text) for text in found["text"]] or None
    listed = found if isinstance(found, list) else [found]
    texts = [to_text(one.get("text") if isinstance(one, dict) and "answer_start" in one else one) for one in listed]
    return [text for text in texts if text.strip()]


def prompt_of(schema: Schema, texts: Sequence[str]) -> str:
    """`texts` are in the order of the schema's text columns."""
    if schema.prompt is None:
        return "\n\n".join(text for text in texts if text.strip())
    return prompts.fill(schema.prompt, dict(zip(prompts.columns_in(schema.prompt), texts, strict=True)).__getitem__)


def request_of(schema: Schema, texts: Sequence[str]) -> str:
    """What the model is given for texts that come with no table."""
    prompt = prompt_of(schema, texts)
    return Conversation([{"role": "user", "content": prompt}]).to_text() if schema.spec.takes_conversations else prompt


class PairReader:
    """In chat, the text is the whole conversation, and the first reference is its last turn."""

    def __init__(self, table: Table, schema: Schema) -> None:
        self.table = table
        self.schema = schema
        self.texts = [table.require(column, "--text") for column in schema.text_columns]
        self.targets = [table.require(column, "--label") for column in schema.label_columns]

    def request(self, row: Row) -> str:
        """What the model is given, with no target."""
        if self.schema.spec.takes_conversations:
            return self.conversation(row).question().to_text()
        return prompt_of(self.schema, [as_text(row[1][column]) for column in self.texts])

    def read(self, row: Row) -> tuple[tuple[str], tuple[str, ...]]:
        text, references = self._pair(row)
        return (text,), references

    def _pair(self, row: Row) -> tuple[str, tuple[str, ...]]:
        if self.schema.task != "chat":
            return self.request(row), self._references(row) if self.targets else ()
        conversation, where = self.conversation(row), self.table.where(row[0])
        turns, references = conversation.turns, None
        if self.targets and holds_turns(row[1][self.targets[0]]):
            turns += read_turns(row[1][self.targets[0]], where)
        elif self.targets and isinstance(cell := row[1][self.targets[0]], Nested) and holds_turns([cell]):
            turns += read_turns([cell], where)
        elif self.targets:
            references = self._references(row)
            turns.append({"role": "assistant", "content": target_of(references)})
        if not any(map(is_trained, turns)):
            raise DataError(f"{where}: there is no assistant turn to learn from. Add the target, or remove the row.")
        while not is_trained(turns[-1]):
            turns.pop()  # Nothing that follows can change the loss.
        return conversation.to_text(), (turns[-1]["content"],) if references is None else references

    def _references(self, row: Row) -> tuple[str, ...]:
        found = [references_in(row[1][column]) for column in self.targets]
        references = tuple(text for texts in found for text in texts or ())
        if not references and None not in found:
            raise BadRow(
                f"{self.table.where(row[0])}: the target in column {self.targets[0]!r} is missing or empty. "
                "Fill it in, or remove the row.",
                "missing-label",
            )
        return references

    def conversation(self, row: Row) -> Conversation:
        where, cells = self.table.where(row[0]), row[1]
        first = self.texts[0]
        turns: list[Turn]
        if not self.schema.prompt and (first.lower() in CONVERSATION_NAMES or holds_turns(cells[first])):
            turns = read_turns(cells[first], where)
        else:
            prompt = prompt_of(self.schema, [as_text(cells[column]) for column in self.texts])
            turns = [*_history(cells.get("history", ""), where), {"role": "user", "content": prompt}]
        system = "" if "system" in self.texts else as_text(cells.get("system", ""))
        if system.strip() and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        return Conversation(turns, read_tools(cells.get("tools") or cells.get("functions"), where))


def target_of(references: Sequence[str]) -> str:
    """What the model learns to generate."""
    return references[0] if references else UNANSWERABLE


def _history(cell: Cell, where: str) -> list[Turn]:
    """Alpaca's earlier turns: a list of [question, answer]."""
    pairs = [as_structure(pair) for pair in as_structure(cell) or ()]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError(f"{where}: 'history' is not a list of [question, answer] pairs. Correct it, or rename it.")
    roles = ("user", "assistant")
    return [{"role": role, "content": to_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]
