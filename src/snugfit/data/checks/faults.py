"""What shows only across rows: repeats, overlap, and labels that are rare, alike or open to another reading."""

from collections.abc import Iterator, Sequence

import numpy as np

from snugfit.data.checks.findings import MOST_LINES, Finding
from snugfit.data.scan import Scan
from snugfit.data.schema import label_cells
from snugfit.data.split import first_alike
from snugfit.data.store import Array, blocks, release
from snugfit.errors import listing, plural, shortened

_FEW_ROWS, _RARE_SHARE = 5, 0.01


def faults_within(scan: Scan) -> Iterator[Finding]:
    if scan.size:
        yield from _repeats(scan)
        yield from scan.schema.spec.faults(scan)
        release(*scan.arrays.values())


def faults_of_labels(scan: Scan, keeps_labels: bool) -> Iterator[Finding]:
    """For the training data. If it `keeps_labels`, those with no rows are an earlier model's."""
    counts, name = scan.counts, scan.origin.name
    if not (scan.size and scan.schema.labels and counts):
        return
    if alike := label_cells.look_alikes(list(counts)):
        text = (
            f"labels {listing(alike)} look alike, but count as different labels. If they mean the same, spell them "
            "the same"
        )
        rarer = sorted(alike, key=counts.__getitem__, reverse=True)
        usual = {label_cells.bare(label): label for label in reversed(rarer)}
        yield finding_at(scan, "similar-labels", "warning", text, _rows_with(scan, [*set(alike) - set(usual.values())]))
    if sum(map(bool, counts.values()) if keeps_labels else [len(counts)]) > max(20, scan.size / 2):
        text = (
            f"{name} has {len(counts):,} labels in {scan.size:,} rows. If the label column is wrong, name the right "
            "one with --label."
        )
        yield Finding("many-labels", "warning", text, name)
    least = max(_FEW_ROWS, _RARE_SHARE * max(counts.values()))
    if rare := [label for label, count in counts.items() if 0 < count < least]:
        text = (
            f"labels with too few rows to learn well: {_counted(rare, counts)}. Add rows for them, or merge them with "
            "other labels"
        )
        yield finding_at(scan, "rare-labels", "warning", text, _rows_with(scan, rare))
    if absent := [label for label, count in counts.items() if not count]:
        kept = "The model keeps such a label, but may forget it, and validation does not score it. Add some old rows."
        text = f"{name} has no row labelled {listing(absent)}. "
        text += kept if keeps_labels else "The model cannot learn a label that has no rows."
        yield Finding("absent-labels", "warning", text, name)


def faults_between(first: Scan, second: Scan, use: str) -> Iterator[Finding]:
    """`use` is what the first is for."""
    if not (first.size and second.size):
        return
    known = np.sort(first.arrays["texts"])
    shared = [known[known.searchsorted(block) % len(known)] == block for block in blocks(second.arrays["texts"])]
    if len(rows := np.flatnonzero(np.concatenate(shared))):
        text = (
            f"{len(rows):,} of {plural(second.size, 'row')} overlap{'s' * (len(rows) == 1)} with the {use} data, "
            "which makes the scores too optimistic"
        )
        yield finding_at(second, "overlap", "warning", text, rows)
    absent = [label for label, count in second.counts.items() if not count and first.counts.get(label)]
    if absent and first.schema.labels and use == "training":
        text = f"{second.origin.name} has no row labelled {listing(absent)}. A label with no rows is not scored."
        yield Finding("absent-labels", "note", text, second.origin.name)
    yield from first.schema.spec.faults_between(first, second, use)
    release(first.arrays["texts"])


def _repeats(scan: Scan) -> Iterator[Finding]:
    texts, targets, spec = scan.arrays["texts"], scan.arrays["targets"], scan.schema.spec
    # A query may rightly have a row for each of its documents, and a prompt for each pair of answers.
    firsts = first_alike(texts - targets if spec.has_corpus(scan.schema) or spec.reads_pairs else texts)
    repeats = firsts != np.arange(len(firsts), dtype=firsts.dtype)
    repeats &= scan.arrays["sizes"][:, 1] > 0
    if repeats.any():
        text = f"duplicate rows, which are kept: {repeats.sum():,}"
        yield finding_at(scan, "duplicates", "note", text, _with_their_like(firsts, repeats), int(repeats.sum()))
    differs = repeats & (targets != targets[firsts])
    if scan.schema.labels and differs.any():
        text = f"{'files' if spec.medium else 'texts'} with conflicting labels: {len(np.unique(firsts[differs])):,}"
        yield finding_at(scan, "conflicting-labels", "warning", text, _with_their_like(firsts, differs))


def _with_their_like(firsts: Array, marked: Array) -> Array:
    """The marked rows and all others with their texts, those of one text side by side."""
    has_mark = np.zeros(len(firsts), bool)
    has_mark[firsts[marked]] = True
    rows = np.flatnonzero(has_mark[firsts])
    return rows[np.argsort(firsts[rows], kind="stable")]


def _rows_with(scan: Scan, names: Sequence[str]) -> Array:
    places = {name: place for place, name in enumerate(scan.counts)}
    wanted = [places[name] for name in names]
    parts = blocks(scan.arrays["classes"])
    return np.flatnonzero(np.concatenate([np.isin(p, wanted) if p.ndim == 1 else p[:, wanted].any(1) for p in parts]))


def _counted(names: Sequence[str], counts: dict[str, int], most: int = 8) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(f"{shortened(name)!r} ({counts[name]})" for name in names[:most]) + more


def finding_at(scan: Scan, kind: str, level: str, text: str, rows: Array, count: int | None = None) -> Finding:
    origin, numbers = scan.origin, scan.arrays["numbers"][rows[:MOST_LINES]].tolist()
    message = f"{origin.name}: {text} ({origin.listing(numbers, len(rows))})."
    return Finding.at(kind, level, message, origin, numbers, count or len(rows))
