"""Where a chart's marks go. The templates draw them, and escape every word."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

WIDTH, HEIGHT = 400, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 384, 12, 208


@dataclass(frozen=True)
class Series:
    """`style` has any of `line`, `dots`, `cloud` and `guide`."""

    name: str
    xs: ArrayLike
    ys: ArrayLike
    style: str = "line"


def chart(title: str, across: str, series: Sequence[Series], *, zero: bool = False) -> dict[str, Any] | None:
    """None if there is nothing to draw. `zero` starts the upright axis at 0."""
    drawn = [(one, np.asarray(one.xs, float), np.asarray(one.ys, float)) for one in series if np.size(one.xs)]
    if all(one.style == "guide" for one, _, _ in drawn):
        return None
    x_ticks = _ticks(np.concatenate([xs for _, xs, _ in drawn]), whole=across == "step")
    y_ticks = _ticks(np.concatenate([*(ys for _, _, ys in drawn), [0] * zero]), whole=False)

    def placed(values: ArrayLike, ticks: list[float], ends: tuple[int, int]) -> list[float]:
        return np.interp(np.asarray(values), [ticks[0], ticks[-1]], ends).round(1).tolist()

    return {
        "title": title,
        "across": across,
        "x_ticks": list(zip(placed(x_ticks, x_ticks, (LEFT, RIGHT)), map(_short, x_ticks), strict=True)),
        "y_ticks": list(zip(placed(y_ticks, y_ticks, (BOTTOM, TOP)), map(_short, y_ticks), strict=True)),
        "series": [
            {
                "name": one.name,
                "style": one.style,
                "points": list(
                    zip(placed(xs, x_ticks, (LEFT, RIGHT)), placed(ys, y_ticks, (BOTTOM, TOP)), strict=True)
                ),
            }
            for one, xs, ys in drawn
        ],
    }


def _ticks(values: Any, whole: bool) -> list[float]:
    low, high = float(values.min()), float(values.max())
    span = max(high - low, abs(high) * 1e-3) if high > low else abs(high) / 5 or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = max(float(whole), next(power * times for times in (1, 2, 5, 10, 20) if power * times >= span / 5))
    first = math.floor(low / step + 1e-9)
    return [place * step for place in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]


def _short(value: float) -> str:
    size, sign = next(
        ((size, sign) for size, sign in ((1e9, "G"), (1e6, "M"), (1e4, "k")) if abs(value) >= size), (1, "")
    )
    return f"{value / (1e3 if sign == 'k' else size):.5g}{sign}"
