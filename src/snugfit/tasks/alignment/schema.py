"""Whether a table holds preferences or prompts for a reward, and in which columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from snugfit.config import Recipe
from snugfit.data.conversations import holds_turns
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns, first_cells, present
from snugfit.data.schema.names import CLASS_NAMES, SOURCE_NAMES, TARGET_NAMES
from snugfit.data.schema.preferences import named_as_pairs, pair_columns
from snugfit.data.schema.prompts import prompted_columns
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.values import Cells, is_empty, is_numeric, is_written, spread
from snugfit.data.table import Cell, Table, as_text
from snugfit.errors import DataError, listing
from snugfit.tasks.language.schema import conversation_columns, source_columns

PREFERENCE, REWARD, GRPO = "preference", "reward", "grpo"
# The label columns of PAIRS are the chosen and the rejected answer. IMPLICIT ones each hold the prompt too, and the
# chosen one counts as the text column. Those of UNPAIRED are any answer and then its label.
PAIRS, IMPLICIT, UNPAIRED, PROMPTS = "pairs", "implicit", "unpaired", "prompts"
_VERDICT_NAMES = ("label", "kto_tag", "desirable")
_VERDICTS = dict.fromkeys(["true", "1", "1.0", "yes"], True) | dict.fromkeys(["false", "0", "0.0", "no"], False)


def verdict_of(cell: Cell) -> bool | None:
    return _VERDICTS.get(as_text(cell).strip().lower())


def alignment_readings(table: Table, recipe: Recipe) -> Iterator[Reading]:
    """A labelled answer in columns of other names than TRL's or a conversation's stays a classifier's row."""
    if task := recipe.task or (GRPO if recipe.reward else PREFERENCE if recipe.method else None):
        told = replace(recipe, task=task)
        yield Reading(task, (), Evidence.SETTING, lambda: alignment_schema(table, told))
        return
    if not (all(named_as_pairs(table)) or any(name.lower() in _VERDICT_NAMES for name in table.columns)):
        return
    cells, told = first_cells(table), replace(recipe, task=PREFERENCE)
    if pair := _pair(table, cells):
        if {*map(table.column, recipe.label or pair)} == {*pair}:
            yield Reading(PREFERENCE, pair, Evidence.SETTING, lambda: alignment_schema(table, told))
    elif recipe.data_version > 4 and not (recipe.label or recipe.text) and (labels := _unpaired_columns(table, cells)):
        is_known = bool(conversation_columns(cells, ())) or labels[0].lower() == "completion"
        if is_known or any(name.lower() in ("prompt", "instruction") for name in table.columns):
            evidence = Evidence.SETTING if is_known else Evidence.TARGET_NAME
            yield Reading(PREFERENCE, tuple(labels), evidence, lambda: alignment_schema(table, told))


def alignment_schema(table: Table, recipe: Recipe) -> Schema:
    """For the recipe's task."""
    cells, task = {name: own for name, own in first_cells(table).items() if name in table.columns}, str(recipe.task)
    texts = [table.require(name, "--text") for name in prompted_columns(recipe.prompt, recipe.text)]
    labels = [table.require(name, "--label") for name in recipe.label or ()]
    if task == GRPO:
        texts = texts or _prompt_columns(cells, ()) or source_columns(table, cells)
        others = labels or [name for name in table.columns if name not in texts]
        return Schema(task, tuple(texts), tuple(others), (), prompt=recipe.prompt, kind=PROMPTS)
    labels = labels or [*(_pair(table, cells) or _unpaired_columns(table, cells))]
    texts = texts or _prompt_columns(cells, labels)
    is_unpaired = bool(labels) and labels[-1] in cells and _are_verdicts(cells[labels[-1]])
    if not texts and len(labels) == 2:
        texts, labels = labels[:1], labels[1:]
    if not (texts and 0 < len(labels) < 3) or (is_unpaired and task == REWARD):
        other = ", or an answer and its true or false label" * (task == PREFERENCE)
        raise DataError(
            f"Cannot tell which columns of {table.name} hold the chosen and the rejected answers{other}. Its columns "
            f"are {listing(table.columns, 20)}. Name the two in that order, each with --label."
        )
    kind = UNPAIRED if is_unpaired else PAIRS if len(labels) == 2 else IMPLICIT
    return Schema(task, tuple(texts), tuple(labels), (), prompt=recipe.prompt, kind=kind)


def match_schema(table: Table, schema: Schema, text: Columns, label: Columns) -> Schema:
    is_same = not (text or label) and present(table, (*schema.text_columns, *schema.label_columns))
    if is_same and schema.kind != PROMPTS:
        return schema
    text = text or (present(table, schema.text_columns) if schema.kind != IMPLICIT else None)
    recipe = Recipe(task=schema.task, text=tuple(text or ()) or None, label=tuple(label or ()) or None)
    return replace(alignment_schema(table, recipe), prompt=schema.prompt)


def columns_to_reward(table: Table, text: Columns) -> tuple[list[str], str | None]:
    """Those of the prompt and that of the answer. Without the latter, the one column holds whole conversations."""
    cells = {name: own for name, own in first_cells(table).items() if name in table.columns}
    names = [table.require(name, "--text") for name in text or ()]
    if not names:
        answers = [
            *(_pair(table, cells) or ()),
            *(n for stem in TARGET_NAMES for n in cells if n.lower() == stem),
        ]
        names = [*_prompt_columns(cells, answers), *answers[:1]]
    if len(names) > 1:
        return names[:-1], names[-1]
    if not (names and all(holds_turns(cell) or "Human:" in as_text(cell) for cell in spread(cells[names[0]], 5))):
        raise DataError(
            f"A reward model reads a prompt and an answer, or a conversation. The columns of {table.name} are "
            f"{listing(table.columns, 20)}. Name them in that order, each with --text."
        )
    return names, None


def _pair(table: Table, cells: Cells) -> tuple[str, str] | None:
    """Under the usual names, and with no label beside them, the answers may be as few and as short as labels."""
    by_name = {name.lower(): name for name in table.columns}
    usual = [by_name[name] for name in ("chosen", "rejected") if name in by_name]
    are_texts = not any(
        is_empty(cells[name]) or is_numeric(cells[name]) or _are_verdicts(cells[name]) for name in usual
    )
    is_usual = len(usual) == 2 and are_texts and by_name.keys().isdisjoint(CLASS_NAMES)
    return (usual[0], usual[1]) if is_usual else pair_columns(table, cells)


def _are_verdicts(cells: Sequence[Cell]) -> bool:
    some = spread(cells)
    return sum(verdict_of(cell) is not None for cell in some) > 0.9 * len(some)


def _unpaired_columns(table: Table, cells: Cells) -> list[str]:
    """Any answer, and its label. Without such a column, the answer is a conversation's last turn."""
    labels = [name for name in table.columns if name.lower() in _VERDICT_NAMES and _are_verdicts(cells[name])]
    answers = [name for stem in TARGET_NAMES for name in table.columns if name.lower() == stem][:1]
    answers = [name for name in answers if is_written(cells[name])]
    return [*answers, labels[0]] if labels and (answers or conversation_columns(cells, ())) else []


def _prompt_columns(cells: Cells, labels: Sequence[str]) -> list[str]:
    """Beside a prompt or an instruction, `source` says where the row came from, and `text` repeats it."""
    if talks := conversation_columns(cells, (), labels):
        return talks[:1]
    by_name = {name.lower(): name for name in cells if name not in labels}
    found = [by_name[name] for name in SOURCE_NAMES if name in by_name]
    return [name for name in found if name.lower() not in ("source", "text")] or found
