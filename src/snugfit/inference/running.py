"""Open a saved model as the kind that it is, and run it on a table. Other processes may share the rows."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from snugfit.config import Execution, Generation
from snugfit.data.examples import Examples, stream_corpus, stream_examples
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.store.literals import TokenRules
from snugfit.data.table import Origin, Table
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import UserError, listing
from snugfit.inference.predictor import Predictor
from snugfit.metrics.assessment import Assessment
from snugfit.metrics.extra import ExtraMetric
from snugfit.models import hub
from snugfit.models.saved_source import open_source
from snugfit.runs import manifest
from snugfit.tasks.registry import all_specs, spec_of

log = logging.getLogger(__name__)
# transformers loads a model without these, and says nothing.
_USED = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


def open_predictor(
    name: str, execution: Execution, base: int | None = None, process_group: ProcessGroup | None = None,
    special_tokens: bool | None = None,
) -> Predictor:  # fmt: skip
    """`base` is the memory that the process held before any model, if that was measured earlier."""
    source = open_source(name)
    stored = manifest.read(source.folder) or {}
    if Path(source.name).is_dir() and (
        gone := [n for n in _USED if n in stored.get("files", ()) and not (source.folder / n).exists()]
    ):
        log.warning(f"{source.name} is missing {listing(gone)}, so it may not answer as it was trained to.")
    if source.commit and not hub.knows_of(source.pinned, manifest.NAME):
        log.warning(
            f"The Hub cannot be reached to ask whether {name} has a {manifest.NAME}. If snugfit trained it, that file "
            "holds its prompt and thresholds, and its answers will be wrong without it. Load the model once with a "
            "network connection."
        )
    if "schema" in stored:
        spec = spec_of(stored["schema"]["task"])
    else:  # A later task is the more particular. What is clearly nothing else is a classifier.
        spec = next((spec for spec in reversed(all_specs()) if spec.opens(source)), all_specs()[0])
    rules = TokenRules.stored(stored)
    rules = rules if special_tokens is None else replace(rules, special_tokens=special_tokens)
    kind = spec.predictor_class()
    return kind.load(source, stored, rules, execution, base, process_group or ProcessGroup())


@contextmanager
def shared_predictor(
    process_group: ProcessGroup, name: str, execution: Execution, base: int | None = None,
    special_tokens: bool | None = None,
) -> Iterator[Predictor]:  # fmt: skip
    """The other processes help with each table, if all can see the model and have room for it."""
    with process_group.summoned(_stand_by, name, execution, special_tokens):
        if predictor := _opened_by_all(process_group, name, execution, base, special_tokens):
            yield predictor
            process_group.dismiss()
    if not predictor:
        yield open_predictor(name, execution, base, special_tokens=special_tokens)


def _opened_by_all(
    process_group: ProcessGroup, name: str, execution: Execution, base: int | None, special_tokens: bool | None
) -> Predictor | None:
    """Another machine may have no such folder, or an older one."""
    folder = Path(name)
    seen = [(path.stat().st_size, int(path.stat().st_mtime)) for path in sorted(folder.rglob("model*.*"))]
    if process_group.size == 1 or len(set(process_group.gather((folder.exists(), *seen)))) > 1:
        return None
    try:
        return process_group.each(lambda: open_predictor(name, execution, base, process_group, special_tokens))
    except UserError:
        return None


def _stand_by(process_group: ProcessGroup, name: str, execution: Execution, special_tokens: bool | None) -> None:
    if predictor := _opened_by_all(process_group, name, execution, None, special_tokens):
        process_group.obey(predictor)


def predict(
    predictor: Predictor, table: Table, text: Columns, how: Generation | None, as_query: bool = False
) -> Iterator[dict[str, Any]]:
    """`as_query` says that the predictor embeds queries. The other processes must then read the same prompt."""
    schema, parts = predictor.requests(table, text)
    with predictor.room.process_group.summoned(_help_to_predict, schema, how, as_query):
        yield from predictor.predict_examples(schema, _relayed(predictor, parts), how)


def _help_to_predict(predictor: Predictor, schema: Schema, how: Generation | None, as_query: bool) -> None:
    predictor = predictor.embedding(as_query) if as_query else predictor
    deque(predictor.predict_examples(schema, _relayed(predictor), how), maxlen=0)


def assess(
    predictor: Predictor, table: Table, schema: Schema, how: Generation | None, extra: ExtraMetric | None = None
) -> Assessment:
    """`schema` is the table's, from the predictor's `match`."""
    corpus = stream_corpus(table) if schema.spec.has_corpus(schema) else ()
    with predictor.room.process_group.summoned(_help_to_assess, schema, how, bool(extra)):
        parts = _relayed(predictor, chain(stream_examples(table, schema), corpus))
        found, answers = predictor.assess(schema, parts, table.name, how, keeps=bool(extra))
    if extra and answers:
        extra.add_to(found, answers)
    return found


def _help_to_assess(predictor: Predictor, schema: Schema, how: Generation | None, keeps: bool) -> None:
    predictor = predictor if schema.task == predictor.schema.task else predictor.ranking()  # See `suited_to`.
    predictor.assess(schema, _relayed(predictor), "", how, keeps=keeps)


def _relayed(predictor: Predictor, parts: Iterable[Examples] = ()) -> Iterator[Examples]:
    """A table cannot be pickled, but what names its rows can."""

    def portable(examples: Examples) -> Examples:
        table = examples.origin
        return replace(examples, origin=table and Origin(table.name, unit=table.unit, parts=table.parts))

    return predictor.room.process_group.relay(map(portable, parts))
