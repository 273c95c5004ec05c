"""Columns of chosen and rejected answers. A task that would read only one of the two must be asked for."""

import re
import shlex

from snugfit.config import Recipe
from snugfit.data.conversations import holds_turns
from snugfit.data.schema import values
from snugfit.data.schema.names import CONVERSATION_NAMES, SOURCE_NAMES
from snugfit.data.schema.values import Cells
from snugfit.data.table import Table, as_structure
from snugfit.errors import DataError
from snugfit.tasks.registry import spec_of

_WORDS = ("(?<!non_)(chosen|preferred|accepted|winning)", "(rejected|dispreferred|non_preferred|losing)")


def named_as_pairs(table: Table) -> list[list[str]]:
    """The columns that may be chosen answers, and those that may be rejected ones. The plainest names come first."""
    found = ([name for name in table.columns if re.fullmatch(rf"(?i)(\w+_)?{words}(_\w+)?", name)] for words in _WORDS)
    return [sorted(names, key=len) for names in found]


def pair_columns(table: Table, cells: Cells) -> tuple[str, str] | None:
    """Beside these, a table may have `chosen_rating` or `rejected_model`."""
    chosen, rejected = ([name for name in names if values.is_written(cells[name])] for names in named_as_pairs(table))
    return (chosen[0], rejected[0]) if chosen and rejected else None


def refuse_half_of_pairs(table: Table, cells: Cells, recipe: Recipe) -> None:
    targets, spec = {*map(table.column, recipe.label or ())}, recipe.task and spec_of(recipe.task)
    is_told = spec and (spec.reads_pairs or recipe.text or (targets and spec.generates))
    pair = pair_columns(table, cells)
    if not pair or is_told or targets - {*pair} or not (spec or len(targets) == 1):
        return
    chosen, rejected = pair
    prompt = next((name for name in table.columns if name.lower() in (*CONVERSATION_NAMES, *SOURCE_NAMES)), None)
    first = values.spread(cells[chosen])[0]
    if holds_turns(first) and len(as_structure(first)) > 1:
        flags = ["--task=chat", f"--text={chosen}"]
    else:
        flags = ["--task=chat", f"--label={chosen}"] if prompt else ["--task=causal-lm", f"--text={chosen}"]
    advice = shlex.join(word for flag in flags for word in flag.split("=", 1))
    raise DataError(
        f"{table.name} holds preference pairs, in {chosen!r} and {rejected!r}. For preference tuning, leave out "
        f"--task and --label. To train on the chosen answers alone, give {advice}."
    )
