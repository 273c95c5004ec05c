"""What was inferred of a table, for people."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from snugfit.data.conversations import Conversation
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.store import Array
from snugfit.errors import listing
from snugfit.tasks.language.reader import CHAT_EXTRAS


def describe_columns(schema: Schema) -> str:
    kind = "labels" if schema.labels else "answers" if schema.task == "extractive-qa" else "targets"
    others = f", {kind} from {listing(schema.label_columns)}" if schema.label_columns else ""
    return f"text from {listing(schema.text_columns)}{others}"


def describe(scan: Scan, most_labels: int) -> list[str]:
    schema = scan.schema
    used = (*schema.text_columns, *schema.label_columns, *(CHAT_EXTRAS if schema.task == "chat" else ()))
    unused = [column for column in scan.columns if not any(f"{name}.".startswith(f"{column}.") for name in used)]
    lines = [
        f"Task:    {schema.task}; {describe_columns(schema)}"
        + (f"; not used: {listing(unused)}" if unused else "")
        + ("" if scan.named or len(scan.columns) == 1 else "; the first row is data, not a header")
    ]
    if schema.prompt:
        lines.append(f"Prompt:  {schema.prompt!r}")
    if schema.task == "regression" and scan.size:
        values = scan.arrays["classes"]
        lines.append(f"Labels:  from {values.min():g} to {values.max():g}, mean {values.mean():.4g}")
    elif scan.counts:
        shown = [f"{label} ({count:,})" for label, count in scan.counts.items()]
        more = f" and {len(shown) - most_labels} more" * (len(shown) > most_labels)
        lines.append(f"Labels:  {', '.join(shown[:most_labels])}{more}")
    return lines


def spread_of(lengths: Array) -> dict[str, int]:
    found = np.quantile(lengths, [0, 0.5, 0.95, 1], method="higher")
    return dict(zip(("min", "median", "p95", "max"), map(int, found), strict=True))


def spell_target(schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
    """A row for people: its `texts`, its target as `expected`, and any `spans` in its last text."""
    if schema.task == "tagging":
        named = ", ".join(f"{texts[0][start:end]} ({kind})" for start, end, kind in target[0])
        return {"texts": texts, "expected": named, "spans": target[0]}
    if schema.task == "extractive-qa":
        spans = [[start, start + len(text), ""] for start, text in target[:1]]
        return {"texts": texts, "expected": " | ".join(dict.fromkeys(text for _, text in target)), "spans": spans}
    if schema.task == "chat":
        texts = [f"{turn['role']}: {turn['content']}" for turn in Conversation.from_text(texts[0]).question().turns]
    if schema.task == "regression":
        names = [f"{value:g}" for value in target]
    elif schema.labels:
        names = [schema.labels[target]] if schema.task == "classification" else list(compress(schema.labels, target))
    else:
        names = target[:1]
    return {"texts": texts, "expected": ", ".join(names)}
