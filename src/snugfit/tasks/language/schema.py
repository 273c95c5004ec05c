"""Whether a table is for a generative model, and if so its task, its columns, its prompt and its kind."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from snugfit.config import Recipe
from snugfit.data.checks.describe import describe_columns
from snugfit.data.conversations import holds_turns
from snugfit.data.schema import Schema, label_cells, prompts
from snugfit.data.schema.columns import Cells, could_be_label, is_numeric, is_prose, text_columns
from snugfit.data.schema.matching import Columns, counted, first_cells, present
from snugfit.data.schema.names import CONVERSATION_NAMES, LABEL_NAMES, REQUEST_NAMES, SOURCE_NAMES, TARGET_NAMES
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.prompts import prompted_columns
from snugfit.data.table import Cell, Nested, Table, as_text
from snugfit.errors import DataError, listing
from snugfit.tasks.language.reader import references_in

log = logging.getLogger(__name__)
_WORDS_IN_AN_ANSWER = 6
# These are for writing even if they repeat or are numbers.
_WRITTEN_NAMES = ("completion", "answers", "references", "summary", "translation")


def language_schema(table: Table, cells: Cells, recipe: Recipe, outline: Callable[[], Outline]) -> Schema | None:
    """None if the table is one of labels. The model is looked at only where the table leaves a doubt."""
    texts = [table.require(column, "--text") for column in prompted_columns(recipe.prompt, recipe.text)]
    targets = [table.require(column, "--label") for column in recipe.label or ()]
    if both := set(texts) & set(targets):
        raise DataError(f"{listing(both)} is given as both --text and --label. Name a different column for each.")
    talks = [name for name in texts or cells if _is_conversation(name, cells[name])]
    if talks and not targets and recipe.task in (None, "chat") and (recipe.task or not _has_labels(cells)):
        answers = [name for name in talks[1:] if name.lower() in TARGET_NAMES]
        return Schema("chat", (talks[0],), tuple(answers[:1]), (), kind="free")
    if talks and recipe.task not in (None, "chat"):
        raise DataError(f"Column {talks[0]!r} holds conversations, which {recipe.task} cannot read. Give --task chat.")
    if recipe.task != "masked-lm":
        targets = targets or _named_targets(cells, texts)
    task = recipe.task or _task(cells, targets, recipe, outline)
    if task is None:
        return None
    if task == "masked-lm" or (task == "causal-lm" and not targets):
        return Schema(task, tuple(texts or text_columns(table, cells)), (), (), prompt=recipe.prompt)
    targets = targets or _other_target(table, cells, texts)
    texts = texts or source_columns(table, {name: cells[name] for name in cells if name not in targets})
    schema = Schema(task, tuple(texts), tuple(targets), (), prompt=recipe.prompt, kind=_kind(cells, texts, targets))
    return with_default_prompt(schema, outline)


def with_default_prompt(schema: Schema, outline: Callable[[], Outline]) -> Schema:
    texts = schema.text_columns
    if schema.prompt or schema.task != "seq2seq":
        return schema
    if len(texts) > 1:
        return replace(schema, prompt=prompts.naming(texts))
    prefix = outline().summary_prefix if schema.kind == "summaries" else ""
    return replace(schema, prompt=f"{prefix}{{{texts[0]}}}" if prefix else None)


def source_columns(table: Table, cells: Cells) -> list[str]:
    by_name = {name.lower(): name for name in cells}
    known = [by_name[name] for name in SOURCE_NAMES if name in by_name]
    if len(known) > 1:
        # Beside other texts, `source` says where a row came from, and Alpaca's `text` repeats the whole row.
        spare = ("source", "text") if "instruction" in by_name or "prompt" in by_name else ("source",)
        known = [name for name in known if name.lower() not in spare]
    return known or text_columns(table, cells)


def _task(cells: Cells, targets: list[str], recipe: Recipe, outline: Callable[[], Outline]) -> str | None:
    names = {name.lower() for name in cells}
    is_squad = names >= {"context", "question", "answers"} and not recipe.label
    if not (recipe.prompt or is_squad):
        if not targets:
            return _task_without_names(cells, outline)
        if not _is_for_writing({targets[0]: cells[targets[0]]} if recipe.label else cells, targets[0], outline):
            return None
    if outline().writes:
        return "chat" if outline().form == "decoder" else "seq2seq"
    return "chat" if names & set(REQUEST_NAMES) and not is_squad else "seq2seq"


def _is_for_writing(cells: Cells, target: str, outline: Callable[[], Outline]) -> bool:
    """A table that could also train a classifier does so, unless its names or the model say otherwise."""
    names, values = {name.lower() for name in cells}, cells[target]
    if _has_labels(cells):
        # Instruction sets often note a category beside each answer.
        return "instruction" in names and not names & {"label", "labels"} and is_prose(values) and outline().writes
    if _are_labels(values):
        is_asked = bool(names & {"prompt", "instruction"})
        return (is_asked or target.lower() in _WRITTEN_NAMES) and outline().writes
    if outline().form is None:
        return _is_free_text(values) and ("instruction" in names or not _may_hold_labels(cells))
    return outline().writes


def _task_without_names(cells: Cells, outline: Callable[[], Outline]) -> str | None:
    if len(cells) == 1:
        return "causal-lm" if outline().form == "decoder" else None
    if _has_labels(cells) or _may_hold_labels(cells):
        return None
    tasks = {(1, "decoder"): "causal-lm", (2, "decoder"): "chat", (2, "encoder-decoder"): "seq2seq"}
    prose = sum(map(is_prose, cells.values()))
    return tasks.get((prose, str(outline().form))) if prose in (1, 2) else None


def _is_conversation(name: str, values: Sequence[Cell]) -> bool:
    return any(map(holds_turns, values[:50])) or (name.lower() in CONVERSATION_NAMES and _holds_objects(values))


def _holds_objects(values: Sequence[Cell]) -> bool:
    return any(isinstance(cell, list) and (not cell or isinstance(cell[0], Nested)) for cell in values)


def _has_labels(cells: Cells) -> bool:
    return any(
        name.lower() in ("label", "labels") or (name.lower() in LABEL_NAMES and _are_labels(values))
        for name, values in cells.items()
    )


def _may_hold_labels(cells: Cells) -> bool:
    return any(could_be_label(name, values) and any(map(as_text, values)) for name, values in cells.items())


def _are_labels(values: Sequence[Cell]) -> bool:
    return is_numeric(values) or (not is_prose(values) and (_repeats(values) or label_cells.looks_multiple(values)))


def _is_free_text(values: Sequence[Cell]) -> bool:
    return is_prose(values) and not _repeats(values)


def _repeats(values: Sequence[Cell]) -> bool:
    return len(set(map(as_text, values))) <= len(values) / 2


def _named_targets(cells: Cells, texts: Sequence[str]) -> list[str]:
    """One column, or several that are numbered, such as summary1 and summary2."""
    for stem in TARGET_NAMES:
        if found := [name for name in cells if re.fullmatch(rf"{stem}([_ ]?\d+)?", name.lower()) and name not in texts]:
            return found
    return []


def _other_target(table: Table, cells: Cells, texts: Sequence[str]) -> list[str]:
    left = [name for name in cells if name not in texts]
    if named := [name for name in left if name.lower() in ("label", "labels")]:
        return named[:1]
    left = left if len(cells) == 2 else [name for name in left if is_prose(cells[name])]
    if len(left) != (1 if texts else 2):
        raise DataError(
            f"Cannot tell which column of {table.name} holds what the model should write. "
            f"Its columns are {listing(table.columns, 20)}. Name one with --label."
        )
    return left[-1:]


def _kind(cells: Cells, texts: Sequence[str], targets: Sequence[str]) -> str:
    if targets[0].lower() == "answers" and "context" in map(str.lower, texts):
        return "squad"
    written = [found[0] for cell in cells[targets[0]] if (found := references_in(cell))]
    share = sum(map(len, written)) / max(1, sum(len(as_text(cell)) for name in texts for cell in cells[name]))
    if re.match("summary|highlights", targets[0].lower()):
        return "summaries"
    if any(name.lower() in REQUEST_NAMES for name in texts) or share < 0.5:
        is_short = sum(len(text.split()) for text in written) < _WORDS_IN_AN_ANSWER * len(written)
        spaceless = sum(map(len, written)) > 12 * sum(len(text.split()) for text in written)
        return "answers" if is_short and not spaceless else "summaries" if share < 0.25 else "free"
    return "translations"


def match_pairs(table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
    """The same for a language task. A model that snugfit did not train takes its task from the table."""
    own_texts = present(table, schema.text_columns)
    if own_texts and schema.kind and not (text or label) and all(map(table.column, schema.label_columns)):
        return schema
    cells = first_cells(table)
    has_turns, task = any(holds_turns(values[0]) for values in cells.values()), schema.task
    if outline.form == "decoder" and not schema.text_columns:
        task = "chat" if has_turns or len(cells) > 1 else "causal-lm"
    recipe = Recipe(task=task, text=tuple(text or own_texts or ()) or None, label=tuple(label or ()) or None)
    found = language_schema(table, cells, recipe, lambda: outline)
    assert found
    if (found.text_columns, found.label_columns) != (recipe.text, recipe.label or ()):
        log.info(f"{table.name}: {describe_columns(found)}.")
    if not schema.text_columns or has_turns:
        return found
    texts = counted(table, schema, found.text_columns) if schema.prompt else found.text_columns
    return replace(found, text_columns=texts, prompt=schema.prompt, kind=schema.kind or found.kind)


def match_requests(table: Table, schema: Schema, text: Columns, outline: Outline) -> Schema:
    """For a table that need have no targets."""
    cells = first_cells(table)
    talks = [name for name in text or cells if holds_turns(cells[table.require(name, "--text")][0])]
    if talks and (schema.task == "chat" or (outline.form == "decoder" and not schema.text_columns)):
        return replace(schema, task="chat", text_columns=(talks[0],), prompt=None)
    given = text or present(table, schema.text_columns)
    found = given or source_columns(
        table, {name: cells[name] for name in cells if name not in schema.label_columns} or cells
    )
    if not given and len(table.columns) > len(found):
        log.info(f"{table.name}: text from {listing(found)}.")
    matched = replace(schema, text_columns=counted(table, schema, found) if schema.prompt else tuple(found))
    return matched if schema.text_columns else with_default_prompt(matched, lambda: outline)
