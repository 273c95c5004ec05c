"""Which columns hold the queries and their documents, and in which of three forms.

A schema's text and label columns are read as one list. By its `kind`, they are:

`retrieval`: a query, its positives, and any negatives.
`scores`: two texts, and how alike they are.
`classes`: a text, and its class. The texts of a class are each other's positives.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from snugfit.config import Recipe
from snugfit.data.formats import retrieval
from snugfit.data.schema import Schema, values
from snugfit.data.schema.columns import choose_columns, given_columns, informative, label_options, text_columns
from snugfit.data.schema.label_cells import bit
from snugfit.data.schema.matching import Columns, first_cells, present
from snugfit.data.schema.names import TARGET_NAMES, TEXT_NAMES
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.values import Cells
from snugfit.data.table import Cell, Table, as_number
from snugfit.errors import DataError, listing

EMBEDDING, RERANKING = "embedding", "reranking"
RETRIEVAL, SCORES, CLASSES = "retrieval", "scores", "classes"
_QUERY = "query|anchor|question"
_ENDING = r"([_ ](passages?|ctxs|docs?|documents?|texts?))?([_ ]?\d+)?"
_POSITIVE, _PASSAGE = f"(pos|positives?|relevant){_ENDING}", f"(passages?|documents?|doc){_ENDING}"
_NEGATIVE = f"(hard[_ ])?(neg|negatives?){_ENDING}"
_FORMS = (
    "Give a query as --text, and its positive and any negatives as --label; or two texts and a score; or a text and "
    "its class."
)


def search_readings(table: Table, cells: Cells, recipe: Recipe, outline: Callable[[], Outline]) -> Iterator[Reading]:
    if recipe.task:
        yield Reading(
            recipe.task,
            (),
            Evidence.LAYOUT,
            partial(infer_schema, table, cells, recipe.task, recipe.text, recipe.label),
        )
        return
    # A sweep stored before format 9 may name no task, and goes on with the one that it began with.
    is_open = recipe.data_version > 4 and not (recipe.text or recipe.label or recipe.prompt)
    if is_open and (found := by_names(table, cells)) and (evidence := _evidence(table, cells, found)):
        is_cross_encoder = len(outline().labels) == 1
        yield Reading.of(replace(found, task=RERANKING if is_cross_encoder else EMBEDDING), evidence)


def _evidence(table: Table, cells: Cells, found: Schema) -> Evidence:
    """A query and a passage may also be what a model reads in order to give a label or an answer."""
    others = [name for name in cells if name not in (*found.text_columns, *found.label_columns)]
    if table.corpus:
        return Evidence.LABEL
    if any(re.search("relevan|grade|judg", name.lower()) and values.are_labels(cells[name]) for name in others):
        return Evidence.NONE
    if any(name.lower() in TARGET_NAMES for name in others):
        return Evidence.WEAK
    return Evidence.LAYOUT if _named(cells, _NEGATIVE) else Evidence.VALUES


def by_names(table: Table, cells: Cells) -> Schema | None:
    """A query and its documents, if the columns are named for them."""
    if table.corpus:
        return Schema(EMBEDDING, (retrieval.QUERY,), (retrieval.POSITIVES, retrieval.NEGATIVES), (), kind=RETRIEVAL)
    queries = [name for word in _QUERY.split("|") for name in cells if name.lower() == word]
    positives = _named(cells, _POSITIVE) or [name for name in _named(cells, _PASSAGE) if values.is_written(cells[name])]
    if not (queries and positives):
        return None
    return Schema(EMBEDDING, (queries[0],), (positives[0], *_named(cells, _NEGATIVE)), (), kind=RETRIEVAL)


def holds_judgments(table: Table) -> bool:
    """Queries with their positives, and no column that could be a score."""
    cells = informative(table, first_cells(table))
    return bool(by_names(table, cells)) and _inferred(table, cells, None, None).kind == RETRIEVAL


def _named(cells: Cells, pattern: str) -> list[str]:
    """Those that hold texts. A column of negatives may be mostly empty."""
    named = [name for name in cells if re.fullmatch(pattern, name.lower())]
    return [name for name in named if not values.is_numeric(values.spread(cells[name]) or ["0"])]


def infer_schema(table: Table, cells: Cells, task: str, text: Columns, label: Columns) -> Schema:
    """For a table whose task is named."""
    schema = replace(_inferred(table, cells, text, label), task=task)
    if schema.kind == CLASSES and schema.task == RERANKING:
        raise DataError(
            f"{table.name} has one text and a class in each row, and a reranker needs a query and a document. Name "
            "them with --text and --label, or give --task embedding."
        )
    return schema


def _inferred(table: Table, cells: Cells, text: Columns, label: Columns) -> Schema:
    texts, labels = given_columns(table, text, label)
    left = {name: cells[name] for name in cells if name not in texts}
    named = None if labels else by_names(table, cells)
    named = named if named and texts in ([], [*named.text_columns]) else None
    if named and (table.corpus or len(named.label_columns) > 1):
        return named
    if labels:
        texts, labels = map(list, choose_columns(table, cells, texts, labels))
        return Schema(EMBEDDING, tuple(texts), tuple(labels), (), kind=_kind(table, cells, texts, labels))
    prose = [name for name in left if name.lower() in TEXT_NAMES or values.is_prose(left[name])]
    written = [*texts, *prose] if len(texts) < 2 else texts
    written = [*named.text_columns, *named.label_columns] if named else written
    options = [
        names[0] for found, names in label_options(table, left) if _may_be_target(found, names[0], left, written)
    ]
    if options and len(written) == 2:
        return _inferred(table, cells, written, options[:1])
    if named or len(written) > 1:
        border = max(1, len(texts))
        return Schema(EMBEDDING, tuple(written[:border]), tuple(written[border:]), (), kind=RETRIEVAL)
    if not options:
        raise DataError(f"Cannot tell what to search for in {table.name}, which has {listing(table.columns)}. {_FORMS}")
    return _inferred(table, cells, *choose_columns(table, cells, texts, None))


def _may_be_target(found: Evidence, name: str, cells: Cells, texts: Sequence[str]) -> bool:
    """Beside two texts, a column of words such as `source` says nothing of how alike they are."""
    if name in texts:
        return False
    return len(texts) < 2 or found == Evidence.LABEL or values.is_numeric(cells[name]) or _holds_scores(cells[name])


def _holds_scores(column: Sequence[Cell]) -> bool:
    some = values.spread(column)
    return sum(score_of(cell) is not None for cell in some) > len(some) / 2


def score_of(cell: Cell) -> float | None:
    """A number, or yes or no."""
    number = as_number(cell)
    return bit(cell) if number is None else number


def _kind(table: Table, cells: Cells, texts: Sequence[str], labels: Sequence[str]) -> str:
    first = cells[labels[0]]
    is_named = re.fullmatch(f"{_POSITIVE}|{_PASSAGE}|{_NEGATIVE}", labels[0].lower())
    if not _holds_scores(first) and (is_named or values.is_written(first)):
        return RETRIEVAL
    if len(labels) == len(texts) == 1:
        return CLASSES
    if len(labels) == 1 and len(texts) == 2 and _holds_scores(first):
        return SCORES
    raise DataError(
        f"{table.name} has text in {listing(texts)} and labels in {listing(labels)}, which is no form of search data. "
        + _FORMS
    )


def match_schema(table: Table, schema: Schema, text: Columns, label: Columns) -> Schema:
    """A model can be scored on any of the forms, whichever it was trained on."""
    own = (*schema.text_columns, *schema.label_columns)
    if schema.kind and not (text or label or table.corpus) and present(table, own):
        return replace(
            schema,
            text_columns=tuple(table.require(name, "--text") for name in schema.text_columns),
            label_columns=tuple(table.require(name, "--label") for name in schema.label_columns),
        )
    cells = informative(table, first_cells(table), [*map(table.column, (*(text or ()), *(label or ())))])
    return infer_schema(table, cells, schema.task, text, label)


def columns_to_embed(table: Table, text: Columns) -> tuple[str, ...]:
    """Several are joined, as a BEIR corpus's title and text are."""
    if text:
        return tuple(table.require(name, "--text") for name in text)
    if present(table, ("_id", "title", "text")):
        return table.require("title", "--text"), table.require("text", "--text")
    cells = first_cells(table)
    if len(found := text_columns(table, informative(table, cells) or cells)) > 1:
        raise DataError(f"{table.name} has text in {listing(found)}. Name the column to embed with --text.")
    return tuple(found)


def columns_to_rank(table: Table, text: Columns) -> tuple[str, ...]:
    """The query's, and the document's."""
    cells = first_cells(table)
    if not text and (named := by_names(table, cells)) and len(named.label_columns) == 1:
        return *named.text_columns, *named.label_columns
    found = [table.require(name, "--text") for name in text or text_columns(table, informative(table, cells) or cells)]
    if len(found) != 2:
        raise DataError(
            f"A reranker reads a query and a document, and {table.name} has text in {listing(found)}. Give --text "
            "twice, with the query's column first."
        )
    return tuple(found)
