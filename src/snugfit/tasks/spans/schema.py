"""Whether a table is for tagging or for extractive-qa, and if so its columns and its types."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from snugfit.config import Recipe
from snugfit.data import tags
from snugfit.data.checks.findings import BadRow, Notes
from snugfit.data.schema import Schema
from snugfit.data.schema.columns import text_columns
from snugfit.data.schema.label_cells import in_order, require_few
from snugfit.data.schema.matching import Columns, first_cells, match_texts, present
from snugfit.data.schema.names import (
    ANSWER_NAMES,
    ANSWER_START_NAMES,
    PASSAGE_NAMES,
    QUESTION_NAMES,
    TAG_NAMES,
    WORD_NAMES,
)
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.values import Cells, holds_objects, is_constant, is_prose, spread
from snugfit.data.table import Cell, Table, as_list, as_text
from snugfit.errors import DataError, listing
from snugfit.tasks.spans.answer_reader import answers_of
from snugfit.tasks.spans.entity_reader import EntityReader, span_parts, spans_of, tags_of, words_of

_LOOKED_AT = 100
_PLAIN_TAGS = "A file with one word per line, and tags that have no prefix, needs a name that ends in .conll."


def tagging_readings(table: Table, cells: Cells, recipe: Recipe, outline: Callable[[], Outline]) -> Iterator[Reading]:
    if label := _tag_column(table, cells, recipe):
        # Beside a column of classes, spans are only a note on the text, as in an export of tweets.
        evidence = Evidence.TARGET_NAME if _has_classes(cells) and not recipe.label else Evidence.LAYOUT
        evidence = Evidence.VALUES if not recipe.task and outline().writes else evidence
    elif not (recipe.task or recipe.label) and (label := _named(cells, ("entities", "spans", "annotations"))):
        is_listed = all(isinstance(cell, list) or cell.startswith("[") for cell in spread(cells[label], 10))
        if is_listed and holds_objects(cells[label]) and not outline().writes:
            yield Reading("tagging", (label,), Evidence.VALUES, lambda: _refuse_objects(table, cells, str(label)), True)
        return
    elif not recipe.task:
        return
    else:
        evidence = Evidence.NONE
    targets = (label,) if label else ()
    yield Reading("tagging", targets, evidence, lambda: with_types(table, tagging_schema(table, cells, recipe)), True)


def _refuse_objects(table: Table, cells: Cells, label: str) -> Schema:
    raise DataError(
        f"Column {label!r} of {table.name} holds objects that are not spans, such as "
        f'{as_text(spread(cells[label])[0])[:100]}. Write each like {{"start": 0, "end": 3, "label": "X"}}, '
        "or name another column with --label."
    )


def _tag_column(table: Table, cells: Cells, recipe: Recipe) -> str | None:
    texts = [table.require(column, "--text") for column in recipe.text or ()]
    given = [table.require(column, "--label") for column in recipe.label or ()]
    words = texts[0] if texts else _named(cells, WORD_NAMES)
    options = given or sorted((name for name in cells if name not in texts), key=_tag_rank)
    return None if recipe.prompt else next((name for name in options if _is_tagged(cells, name, words)), None)


def tagging_schema(table: Table, cells: Cells, recipe: Recipe) -> Schema:
    """With no labels yet: see `with_types`."""
    texts = [table.require(column, "--text") for column in recipe.text or ()]
    given = [table.require(column, "--label") for column in recipe.label or ()]
    words = texts[0] if texts else _named(cells, WORD_NAMES)
    label = _tag_column(table, cells, recipe) or (given[0] if given else _named(cells, TAG_NAMES))
    if not label or len(given) > 1 or len(texts) > 1:
        raise DataError(
            f"Tagging takes one column of text or words, and one of spans or tags. {table.name} has "
            f"{listing(table.columns, 20)}. Name the two with --text and --label. {_PLAIN_TAGS}"
        )
    others = {name: cells[name] for name in cells if name != label}
    if _holds_spans(cells[label]):
        return Schema("tagging", tuple((texts or text_columns(table, others))[:1]), (label,), (), kind="spans")
    aliases = {str(number): name for number, name in enumerate(recipe.label_names or ())}
    found = [aliases.get(tag, tag) for cell in cells[label][:2000] for tag in tags_of(cell)]
    if all(isinstance(cell, str) and len(tags_of(cell)) < 2 for cell in cells[label]) and not any(
        map(as_list, cells[label])
    ):
        raise DataError(f"No row of {table.name} has more than one tag, so its rows are not sentences. {_PLAIN_TAGS}")
    if found and all(tag.isdecimal() for tag in found):
        raise DataError(
            f"The tags in column {label!r} of {table.name} are numbers, which do not say where an entity starts. Give "
            "--label-names a file with their names, one per line, from tag 0: O, B-PER, I-PER and so on."
        )
    return Schema(
        "tagging", (words or text_columns(table, others)[0],), (label,), (), aliases, kind=tags.scheme_of(found)
    )


def with_types(table: Table, schema: Schema) -> Schema:
    reader, types = EntityReader(table, schema, Notes(table)), set[str]()
    first_error = None
    for row in table.scan():
        try:
            types.update(kind for _, _, kind in reader.read(row)[1][0])
        except BadRow as error:
            first_error = first_error or error
        require_few(len(types), table.name, reader.label)
    if not types:
        raise first_error or DataError(
            f"Column {reader.label!r} of {table.name} marks no entity. Add some, or name another column with --label."
        )
    return replace(schema, labels=tags.labels_for(in_order(types)))


def question_readings(table: Table, cells: Cells, recipe: Recipe, outline: Callable[[], Outline]) -> Iterator[Reading]:
    """Answers that only happen to stand in their passages may be for a generative model."""
    if schema := question_schema(table, cells, recipe):
        has_offsets = not outline().writes and question_schema(table, cells, recipe, needs_offsets=True)
        evidence = Evidence.LAYOUT if has_offsets or outline().form == "encoder" else Evidence.VALUES
        yield replace(Reading.of(schema, evidence), is_structured=True)


def question_schema(table: Table, cells: Cells, recipe: Recipe, *, needs_offsets: bool = False) -> Schema | None:
    """Unless the recipe names the task, the answers must stand in their passages."""
    is_told = recipe.task == "extractive-qa"
    if not is_told and (recipe.task or recipe.prompt or recipe.max_target_length):
        return None
    given = [table.require(column, "--label") for column in recipe.label or ()]
    label = given[0] if given else _named(cells, ANSWER_NAMES)
    texts = question_columns(table, {name: cells[name] for name in cells if name != label}, recipe.text, is_told)
    if is_told and not (texts and label and len(given) < 2):
        raise DataError(
            f"extractive-qa takes a question, a passage and an answer. {table.name} has {listing(table.columns, 20)}. "
            "Name them with --text QUESTION --text PASSAGE --label ANSWER."
        )
    if not (texts and label):
        return None
    starts = cells.get(_named(cells, ANSWER_START_NAMES) or "") or [""] * _LOOKED_AT
    rows = [
        (found[0], as_text(passage))
        for cell, start, passage in zip(cells[label][:_LOOKED_AT], starts, cells[texts[1]], strict=False)
        if (found := answers_of(cell, start))
    ]
    has_offsets = any(start is not None for (start, _), _ in rows)
    are_quoted = sum(text.strip() in passage for (_, text), passage in rows) > 0.9 * len(rows)
    are_varied = len({text for (_, text), _ in rows}) > len(rows) / 4
    is_extractive = is_told or has_offsets or (are_quoted and are_varied and not needs_offsets)
    return Schema("extractive-qa", texts, (label,), ()) if is_extractive else None


def question_columns(table: Table, cells: Cells, text: Sequence[str] | None, guess: bool) -> tuple[str, str] | None:
    """The question's and the passage's. Where names do not tell, the passage is the longer."""
    names = [table.require(column, "--text") for column in text or ()] or list(cells)
    question, passage = _named(names, QUESTION_NAMES), _named(names, PASSAGE_NAMES)
    if question and passage and (not text or len(text) == 2):
        return question, passage
    prose = names if text else [name for name in names if guess and is_prose(cells[name])]
    if not guess or len(prose) != 2 or not set(prose) <= set(cells):
        return None
    question, passage = prose if text else sorted(prose, key=lambda name: sum(map(len, cells[name])))
    return question, passage


def _named(names: Sequence[str] | Cells, known: Sequence[str]) -> str | None:
    by_name = {name.lower(): name for name in names}
    return next((by_name[name] for name in known if name in by_name), None)


def _tag_rank(name: str) -> int:
    return TAG_NAMES.index(name.lower()) if name.lower() in TAG_NAMES else len(TAG_NAMES)


def _has_classes(cells: Cells) -> bool:
    name = _named(cells, ("label", "sentiment", "category", "class", "intent"))
    if not name or is_constant(cells[name]):
        return False
    single = [cell for cell in cells[name][:_LOOKED_AT] if isinstance(cell, str) and cell]
    return any(cell[0] not in "[{" and not any(map(tags.is_tag, tags_of(cell))) for cell in single)


def _holds_spans(values: Sequence[Cell]) -> bool:
    """Most rows may have none."""
    listed = (
        cell for cell in values if (cell[0] if isinstance(cell, list) and cell else str(cell))[:2] not in ("", "[]")
    )
    firsts = [spans_of(cell) for cell, _ in zip(listed, range(10), strict=False)]
    return any(found and span_parts(found[0]) for found in firsts)


def _is_tagged(cells: Cells, label: str, words: str | None) -> bool:
    values = cells[label][:_LOOKED_AT]
    rows = [tags_of(cell[:2000]) for cell in values]
    found = [tag for row in rows for tag in row]
    if any(len(row) > 1 for row in rows) and tags.are_tags(found):
        return True
    if words and words != label and as_list(cells[words][0]) and (label.lower() in TAG_NAMES or "tag" in label.lower()):
        matches = sum(len(words_of(cell)) == len(row) for cell, row in zip(cells[words], rows, strict=False))
        if matches > 0.9 * len(rows):
            return True
    return _holds_spans(cells[label])


def match_spans(table: Table, schema: Schema, text: Columns, label: Columns) -> Schema:
    """The same for tagging and extractive-qa. A tagger trained on spans can be scored on words, and the reverse."""
    cells, names = first_cells(table), tuple(schema.aliases.values()) or None
    if schema.task == "extractive-qa" or (present(table, schema.text_columns) and present(table, schema.label_columns)):
        text, label = text or present(table, schema.text_columns), label or present(table, schema.label_columns)
    recipe = Recipe(
        task=schema.task, text=tuple(text or ()) or None, label=tuple(label or ()) or None, label_names=names
    )
    found = (tagging_schema if schema.task == "tagging" else question_schema)(table, cells, recipe)
    assert found
    return replace(found, labels=schema.labels)


def match_span_texts(table: Table, schema: Schema, text: Columns) -> tuple[str, ...]:
    given = text or present(table, schema.text_columns)
    if schema.task == "tagging":
        words = [name for name in table.columns if name.lower() in WORD_NAMES and not table.column("text")]
        return match_texts(table, replace(schema, text_columns=("text",)), given or words[:1])
    if found := question_columns(table, first_cells(table), given, guess=True):
        return found
    raise DataError(
        f"The model reads a question and a passage, and {table.name} has {listing(table.columns, 20)}. "
        "Name the two with --text QUESTION --text PASSAGE."
    )
