"""Whether a table is for a generative model, and if so its task, its columns, its prompt and its kind."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from snugfit.config import Recipe
from snugfit.data.checks.describe import describe_columns
from snugfit.data.conversations import holds_turns
from snugfit.data.schema import Schema, prompts
from snugfit.data.schema.columns import given_columns, informative, text_columns
from snugfit.data.schema.matching import Columns, counted, first_cells, present
from snugfit.data.schema.names import (
    CONVERSATION_NAMES,
    LABEL_NAMES,
    REQUEST_NAMES,
    SOURCE_NAMES,
    TARGET_NAMES,
    USUAL_NAMES,
)
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.prompts import prompted_columns
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.values import (
    Cells,
    are_labels,
    are_sentences,
    holds_objects,
    is_empty,
    is_numeric,
    is_prose,
    repeats,
)
from snugfit.data.table import Nested, Table, as_text
from snugfit.errors import DataError, listing
from snugfit.tasks.language.reader import references_in

log = logging.getLogger(__name__)
_WORDS_IN_AN_ANSWER = 6
# These are targets to generate even if they repeat or are numbers.
_WRITTEN_NAMES = ("completion", "answers", "references", "summary", "translation")


def language_readings(table: Table, cells: Cells, recipe: Recipe, outline: Callable[[], Outline]) -> Iterator[Reading]:
    """The model is looked at only where the table leaves a doubt."""
    texts, given = given_columns(table, prompted_columns(recipe.prompt, recipe.text), recipe.label)

    def reading(task: str, targets: Sequence[str], evidence: Evidence) -> Reading:
        told = replace(recipe, task=task, label=tuple(targets) or None)
        return Reading(task, tuple(targets), evidence, lambda: language_schema(table, cells, told, outline))

    if recipe.task:
        yield reading(recipe.task, given, Evidence.LABEL)
    elif conversation_columns(cells, texts) and (not given or holds_objects(cells[given[0]])):
        yield reading("chat", given, Evidence.LAYOUT)
    elif recipe.prompt:
        yield reading(_task(cells, outline), given, Evidence.LABEL)
    elif len(pair := _languages(cells, outline)) == 2 and not given and outline().form != "encoder":
        for target in (name for name in reversed(pair) if name not in texts):
            yield reading(_task(cells, outline), [target], Evidence.TARGET_NAME)
    elif targets := given or _named_targets(cells, texts) or _written_labels(cells, texts):
        if evidence := _evidence(cells, targets[0], outline):
            yield reading(_task(cells, outline), targets, evidence)
    elif task := _task_without_names(cells, outline):
        yield reading(task, (), Evidence.WEAK)


def language_schema(table: Table, cells: Cells, recipe: Recipe, outline: Callable[[], Outline]) -> Schema:
    """For the recipe's task."""
    texts, targets = given_columns(table, prompted_columns(recipe.prompt, recipe.text), recipe.label)
    talks, task = conversation_columns(cells, texts, targets), str(recipe.task)
    if talks and task != "chat":
        raise DataError(f"Column {talks[0]!r} holds conversations, which {task} cannot read. Give --task chat.")
    if talks and not (texts and targets):
        answers = targets or [name for name in talks[1:] if name.lower() in TARGET_NAMES]
        return Schema("chat", (talks[0],), tuple(answers[:1]), (), kind="free")
    if task != "masked-lm":
        targets = targets or _named_targets(cells, texts)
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
    if [*map(str.lower, known)] == ["source"] and len(cells) > 1 and repeats(cells[known[0]]):
        return text_columns(table, cells)
    if len(known) > 1:
        # Beside other texts, `source` says where a row came from, and Alpaca's `text` repeats the whole row.
        spare = ("source", "text") if "instruction" in by_name or "prompt" in by_name else ("source",)
        known = [name for name in known if name.lower() not in spare]
    return known or text_columns(table, cells)


def _task(cells: Cells, outline: Callable[[], Outline]) -> str:
    if outline().writes:
        return "chat" if outline().form == "decoder" else "seq2seq"
    return "chat" if {*map(str.lower, cells)} & {*REQUEST_NAMES} and not _is_squad(cells) else "seq2seq"


def _is_squad(cells: Cells) -> bool:
    return {*map(str.lower, cells)} >= {"context", "question", "answers"}


def _evidence(cells: Cells, target: str, outline: Callable[[], Outline]) -> Evidence:
    """That a model is to generate this column."""
    names, name, column = {other.lower() for other in cells if other != target}, target.lower(), cells[target]
    if _is_squad(cells) and name == "answers":
        return Evidence.LAYOUT if outline().writes else Evidence.TARGET_NAME
    is_asked = bool(names & {"prompt", "instruction"})
    if name in ("label", "labels") and not are_sentences(column) and not holds_objects(column):
        return Evidence.NONE
    if name in LABEL_NAMES and are_labels(column):
        return Evidence.NONE
    if outline().form == "encoder" or is_empty(column):
        return Evidence.NONE
    has_name = bool(_named_targets({target: column}, ()))
    if repeats(column) and not holds_objects(column) and not (outline().writes and is_prose(column)):
        is_written = outline().writes and ((is_asked and has_name) or name in _WRITTEN_NAMES)
        return Evidence.TARGET_NAME if is_written else Evidence.WEAK if has_name else Evidence.NONE
    if "instruction" in names or (is_asked and name == "completion"):
        return Evidence.LAYOUT
    if not (is_prose(column) or holds_objects(column)):
        is_answer = has_name and (names & {*REQUEST_NAMES} or (outline().writes and name in _WRITTEN_NAMES))
        if not (is_answer or (outline().writes and not are_labels(column))):
            return Evidence.WEAK if has_name else Evidence.NONE
    # Beside a review, `summary` is its headline.
    is_headline = name == "summary" and not names & {*SOURCE_NAMES} and not outline().writes
    return Evidence.WEAK if is_headline else Evidence.TARGET_NAME


def _languages(cells: Cells, outline: Callable[[], Outline]) -> list[str]:
    """The columns of text that are named by a language's code, such as de, pt-BR or translation.deu_Latn."""
    code = r"(translation\.)?([a-z]{2}([-_][A-Z]{2})?|[a-z]{3}_[A-Z][a-z]{3})"
    named = [name for name in cells if re.fullmatch(code, name)]
    if len(named) == len(cells) == 2 and not any(is_numeric(cells[name]) for name in named) and outline().writes:
        return named  # A glossary has single words.
    return [name for name in named if _is_text(cells, name)]


def _written_labels(cells: Cells, texts: Sequence[str]) -> list[str]:
    return [
        name
        for name in cells
        if name.lower() in ("label", "labels") and name not in texts and are_sentences(cells[name])
    ]


def _task_without_names(cells: Cells, outline: Callable[[], Outline]) -> str | None:
    texts = [name for name in cells if name.lower() == "text" or len(cells) == 1 or _is_text(cells, name)]
    tasks = {(1, "decoder"): "causal-lm", (2, "decoder"): "chat", (2, "encoder-decoder"): "seq2seq"}
    return tasks.get((len(texts), str(outline().form))) if len(texts) in (1, 2) else None


def _is_text(cells: Cells, name: str) -> bool:
    return is_prose(cells[name]) and not holds_objects(cells[name])


def conversation_columns(cells: Cells, texts: Sequence[str], targets: Sequence[str] = ()) -> list[str]:
    """The columns that hold them: those of the prompt first, and those of an answer last."""

    def is_conversation(name: str) -> bool:
        has_lists = any(
            isinstance(cell, list) and (not cell or isinstance(cell[0], Nested)) for cell in cells[name][:50]
        )
        return any(map(holds_turns, cells[name][:50])) or (name.lower() in CONVERSATION_NAMES and has_lists)

    found = [name for name in texts or cells if name not in targets and is_conversation(name)]
    return sorted(found, key=lambda name: (name.lower() in TARGET_NAMES, name.lower() not in USUAL_NAMES))


def _named_targets(cells: Cells, texts: Sequence[str]) -> list[str]:
    """One column, or several that are numbered, such as summary1 and summary2."""
    for stem in TARGET_NAMES:
        if found := [name for name in cells if re.fullmatch(rf"{stem}([_ ]?\d+)?", name.lower()) and name not in texts]:
            return sorted(found, key=lambda name: (len(name), name))
    return []


def _other_target(table: Table, cells: Cells, texts: Sequence[str]) -> list[str]:
    left = [name for name in cells if name not in texts]
    if named := [name for name in left if name.lower() in ("label", "labels")]:
        return named[:1]
    left = left if len(cells) == 2 else [name for name in left if _is_text(cells, name)]
    if len(left) != (1 if texts else 2):
        raise DataError(
            f"Cannot tell which column of {table.name} holds what the model should generate. Its columns are "
            f"{listing(table.columns, 20)}. Name one with --label."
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
    named = [*map(table.column, (*(recipe.text or ()), *(recipe.label or ())))]
    found = language_schema(table, informative(table, cells, named), recipe, lambda: outline)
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
    if talks and (schema.spec.takes_conversations or (outline.form == "decoder" and not schema.text_columns)):
        return replace(schema, task="chat", text_columns=(talks[0],), prompt=None)
    given = text or present(table, schema.text_columns)
    found = given or source_columns(
        table, {name: cells[name] for name in cells if name not in schema.label_columns} or cells
    )
    if not given and len(table.columns) > len(found):
        log.info(f"{table.name}: text from {listing(found)}.")
    matched = replace(schema, text_columns=counted(table, schema, found) if schema.prompt else tuple(found))
    return matched if schema.text_columns else with_default_prompt(matched, lambda: outline)
