"""What was inferred of a table, for people."""

import numpy as np

from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.store import Array
from snugfit.errors import listing


def describe_columns(schema: Schema) -> str:
    kind = "labels" if schema.labels else schema.spec.target_noun
    others = f", {kind} from {listing(schema.label_columns)}" if schema.label_columns else ""
    return f"text from {listing(schema.text_columns)}{others}"


def describe(scan: Scan, most_labels: int) -> list[str]:
    schema = scan.schema
    used = (*schema.text_columns, *schema.label_columns, *schema.spec.extra_columns)
    unused = [column for column in scan.columns if not any(f"{name}.".startswith(f"{column}.") for name in used)]
    lines = [
        f"Task:    {schema.task}; {describe_columns(schema)}"
        + (f"; not used: {listing(unused)}" if unused else "")
        + ("" if scan.named or len(scan.columns) == 1 else "; the first row is data, not a header")
    ]
    if schema.prompt:
        lines.append(f"Prompt:  {schema.prompt!r}")
    if scan.size and (targets := schema.spec.describe_targets(scan)):
        lines.append(f"Labels:  {targets}")
    elif scan.counts:
        shown = [f"{label} ({count:,})" for label, count in scan.counts.items()]
        more = f" and {len(shown) - most_labels} more" * (len(shown) > most_labels)
        lines.append(f"Labels:  {', '.join(shown[:most_labels])}{more}")
    return lines


def spread_of(lengths: Array) -> dict[str, int]:
    found = np.quantile(lengths, [0, 0.5, 0.95, 1], method="higher")
    return dict(zip(("min", "median", "p95", "max"), map(int, found), strict=True))
