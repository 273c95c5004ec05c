"""What was inferred of a table, for people."""

from itertools import accumulate, islice

import numpy as np

from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.store import Array
from snugfit.errors import listing, shortened
from snugfit.utils.terminal import one_line

_LABEL_CHARACTERS = 400


def describe_columns(schema: Schema) -> str:
    kind = "labels" if schema.labels else schema.spec.target_noun
    others = f", {kind} from {listing(schema.label_columns)}" if schema.label_columns else ""
    return f"{schema.spec.medium or 'text'} from {listing(schema.text_columns)}{others}"


def describe(scan: Scan, most_labels: int) -> list[str]:
    schema = scan.schema
    used = (*schema.text_columns, *schema.label_columns, *schema.spec.extra_columns)
    used += (scan.grouped_by,) if scan.grouped_by else ()
    used_parts = {name.rsplit(".", cuts)[0] for name in used for cuts in range(name.count(".") + 1)}
    unused = [column for column in scan.columns if column not in used_parts]
    lines = [
        f"Task:    {schema.task}; {describe_columns(schema)}"
        + (f"; unused columns: {listing(unused)}" if unused else "")
        + ("" if scan.named or len(scan.columns) == 1 else "; the first row is data, not a header")
    ]
    if schema.prompt:
        lines.append(f"Prompt:  {schema.prompt!r}")
    if scan.size and (targets := schema.spec.describe_targets(scan)):
        lines.append(f"Labels:  {targets}")
    elif scan.counts:
        shown = [f"{shortened(label)} ({count:,})" for label, count in islice(scan.counts.items(), most_labels)]
        shown = [one for one, end in zip(shown, accumulate(map(len, shown)), strict=True) if end <= _LABEL_CHARACTERS]
        more = f" and {len(scan.counts) - len(shown):,} more" * (len(scan.counts) > len(shown))
        lines.append(f"Labels:  {', '.join(shown)}{more}")
    return [*map(one_line, lines)]


def spread_of(lengths: Array) -> dict[str, int]:
    found = np.quantile(lengths, [0, 0.5, 0.95, 1], method="higher")
    return dict(zip(("min", "median", "p95", "max"), map(int, found), strict=True))
