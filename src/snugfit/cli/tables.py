"""Scores as a table for people."""

from collections.abc import Iterator

from snugfit.errors import plural
from snugfit.utils.terminal import one_line

# With more scores of single labels than this, they would push the overall ones off the screen.
_MOST_LABEL_SCORES = 100
_WORST_SHOWN = 20


def score_table(splits: dict[str, dict[str, float]]) -> str:
    from snugfit import metrics  # It needs NumPy, and --help does not.

    blocks = []
    for key, scores in _with_slices(splits):
        split = "validation" if key == "eval" else key
        by_label = [name for name in scores if "/" in name]
        shown = by_label if len(by_label) <= _MOST_LABEL_SCORES else _worst(by_label, scores)
        names = [*metrics.names_in(scores), *shown]
        width = max(len(one_line(name)) for name in [*names, split])
        others = metrics.references_in(scores)
        lines = [f"{split:<{width}}  {'':>8}  {'95% interval':<20}  {'  '.join(others)}".rstrip()]
        for name in names:
            line = f"{one_line(name):<{width}}  {scores[name]:>8.4f}"
            if "/" not in name:
                low, high, *beside = (scores.get(f"{name}_{kind}") for kind in ("low", "high", *others))
                interval = "" if low is None else f"{low:.4f} to {high:.4f}"
                line += f"  {interval:<20}" + "".join(f"  {'' if one is None else f'{one:.4f}':<8}" for one in beside)
            lines.append(line.rstrip())
        if len(shown) < len(by_label):
            lines.append(
                f"Showing the {len(shown)} worst of {len(by_label):,} per-label scores. --json prints them all."
            )
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _with_slices(splits: dict[str, dict[str, float]]) -> Iterator[tuple[str, dict[str, float]]]:
    from snugfit.metrics import slices

    for split, scores in splits.items():
        yield split, {name: value for name, value in scores.items() if not slices.is_slice(name)}
        for name, own in slices.by_slice(scores).items():
            yield one_line(f"{name} ({plural(int(own.pop('rows')), 'row')})"), own


def _worst(names: list[str], scores: dict[str, float]) -> list[str]:
    """By the first metric alone, as two metrics have no common scale."""
    metric = names[0].partition("/")[0]
    own = [name for name in names if name.startswith(f"{metric}/")]
    return sorted(own, key=scores.__getitem__)[:_WORST_SHOWN]
