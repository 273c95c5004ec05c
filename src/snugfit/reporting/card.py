"""model/README.md: the model card, in the Hub's format."""

import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from snugfit import metrics
from snugfit.data.schema import Schema
from snugfit.reporting.pages import settings_of
from snugfit.reporting.verdict import without_folders
from snugfit.runs.record import Record

NAME = "README.md"
_SPLITS = {"test": "Test", "eval": "Validation"}
_MOST_LABELS = 200
# The Hub no longer lists it as a pipeline.
_ONLY_A_TAG = "text2text-generation"
# A link that nothing uses, which is Markdown's way to write a comment.
_SEAL = "\n[checksum]: # ("


def card(
    record: Record, scores: dict[str, dict[str, float]], data: str, rows: dict[str, int], hub_base: str | None = None
) -> str:
    """`data` names the training data, and `rows` counts the rows of `train`, `eval` and `test`. No row is shown."""
    recipe, schema, settings = record.recipe, record.schema or {}, settings_of(record)
    base = settings["--model"]
    lines = [f"# {_text(Path(base).name)}, fine-tuned on {_text(data)}", ""]
    lines += [f"This model was fine-tuned from {_text(base)} for {recipe.task}, with snugfit.", ""]
    lines += ["```python", "import snugfit", "", 'model = snugfit.load("FOLDER OR HUB NAME")', "```", ""]
    lines += ["It is also a standard transformers model, which loads with from_pretrained.", "", "## Data", ""]
    uses = {"train": "for training", "eval": "for validation", "test": "for testing"}
    facts = {
        "Rows": ", ".join(f"{count:,} {uses[split]}" for split, count in rows.items() if count),
        "Input columns": ", ".join(schema["text_columns"]),
        "Target columns": ", ".join(schema["label_columns"]),
        "Labels": ", ".join(schema["labels"][:_MOST_LABELS]) + ", ..." * (len(schema["labels"]) > _MOST_LABELS),
    }
    lines += [f"- {name}: {_text(fact)}" for name, fact in facts.items() if fact]
    for split in (name for name in _SPLITS if name in scores):
        title = "Cross-validation" if split == "eval" and recipe.few_shot else _SPLITS[split]
        lines += ["", f"## {title} scores", "", *_score_table(scores[split])]
    if record.warnings:
        lines += ["", "## Warnings", "", *(f"- {_text(without_folders(warning))}" for warning in record.warnings)]
    lines += ["", "## Training settings", "", *_table(["Setting", "Value"], [*map(list, settings.items())])]
    lines += ["", _text(", ".join(f"{name} {version}" for name, version in record.versions.items())), ""]
    return _sealed(f"---\n{_header(record, scores, data, hub_base)}---\n\n" + "\n".join(lines))


def base_model_in(folder: Path) -> str | None:
    """The one that a folder's card names."""
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        base = yaml.safe_load((folder / NAME).read_text(encoding="utf-8").split("---\n")[1])["base_model"]
        return base if isinstance(base, str) else None
    return None


def is_untouched(text: str) -> bool:
    """Whether this is a card as snugfit wrote it, which a later one may replace."""
    return text == _sealed(text.rpartition(_SEAL)[0])


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{zlib.crc32(text.encode()):08x})\n"


def _header(record: Record, scores: dict[str, dict[str, float]], data: str, base: str | None) -> str:
    schema, name = Schema.from_json(record.schema or {}), re.sub(r"[^\w.-]+", "-", data).strip("-") or "data"
    task = schema.spec.hub_task(schema)
    header: dict[str, Any] = {"library_name": schema.spec.library}
    header |= {"tags": ["snugfit", task]} if task == _ONLY_A_TAG else {"pipeline_tag": task, "tags": ["snugfit"]}
    if base:
        header["base_model"] = base
    results = [
        {
            "task": {"type": task},
            "dataset": {"name": name, "type": "private", "split": split},
            "metrics": [{"type": metric, "value": round(found[metric], 4)} for metric in metrics.names_in(found)],
        }
        for split, found in scores.items()
    ]
    return yaml.safe_dump(header | ({"model-index": [{"name": name, "results": results}]} if results else {}))


def _score_table(scores: dict[str, float]) -> list[str]:
    def shown(name: str) -> str:
        return f"{scores[name]:.4f}" if name in scores else ""

    others = metrics.references_in(scores) or ["baseline"]
    rows = [
        [n, shown(n), f"{shown(f'{n}_low')} to {shown(f'{n}_high')}" * (f"{n}_low" in scores)]
        + [shown(f"{n}_{other}") for other in others]
        for n in metrics.names_in(scores)
    ]
    titles = ["Before training" if other == "before" else "Baseline" for other in others]
    return _table(["Metric", "Score", "95% interval", *titles], rows)


def _table(head: list[str], rows: list[list[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in [head, *rows]]
    return [lines[0], "|---" * len(head) + "|", *lines[1:]]


def _text(text: str) -> str:
    """Whatever Markdown, HTML or a template could act on becomes a character reference, which shows as itself."""
    marked = r"[^\w .,;%/'\"?=+-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return re.sub(marked, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
