"""Scores as a table for people."""

from snugfit.utils.terminal import one_line


def score_table(splits: dict[str, dict[str, float]]) -> str:
    from snugfit import metrics  # It needs NumPy, and --help does not.

    blocks = []
    for split, scores in splits.items():
        names = [*metrics.names_in(scores), *(name for name in scores if "/" in name)]
        width = max(len(one_line(name)) for name in [*names, split])
        other = next((kind for kind in ("baseline", "before") if any(f"{name}_{kind}" in scores for name in names)), "")
        lines = [f"{split:<{width}}  {'':>8}  {'95% interval':<20}  {other}".rstrip()]
        for name in names:
            line = f"{one_line(name):<{width}}  {scores[name]:>8.4f}"
            if "/" not in name and f"{name}_low" in scores:
                interval = f"{scores[f'{name}_low']:.4f} to {scores[f'{name}_high']:.4f}"
                line += f"  {interval:<20}  {scores[f'{name}_{other}']:.4f}" if other else f"  {interval}"
            lines.append(line)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
