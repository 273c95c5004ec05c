"""Draws test scores against time, as SVG."""

import math

WIDTH, HEIGHT = 400, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 384, 12, 208


def _ticks(values: list[float]) -> list[float]:
    """About five round steps that cover the values."""
    least_step = (max(values) - min(values)) / 5 or 0.01
    power = 10 ** math.floor(math.log10(least_step))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= least_step)
    first, last = math.floor(min(values) / step), math.ceil(max(values) / step)
    return [place * step for place in range(first, max(first + 1, last) + 1)]


def _position(value: float, ticks: list[float], start: int, end: int) -> float:
    return round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def svg(runs: dict[str, tuple[float, float]], peer: str) -> str:
    """`runs` has the seconds and the score of each. A line joins all but the peer's."""
    x_ticks = _ticks([seconds for seconds, _ in runs.values()])
    y_ticks = _ticks([score for _, score in runs.values()])
    points = {}
    for name in sorted(runs, key=runs.get):
        seconds, score = runs[name]
        points[name] = _position(seconds, x_ticks, LEFT, RIGHT), _position(score, y_ticks, BOTTOM, TOP)
    marks = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="gray"/>',
    ]
    for tick in x_ticks:
        x = _position(tick, x_ticks, LEFT, RIGHT)
        marks.append(f'<text x="{x}" y="{BOTTOM + 15}" text-anchor="middle">{tick:g}</text>')
    for tick in y_ticks:
        y = _position(tick, y_ticks, BOTTOM, TOP)
        marks.append(f'<text x="{LEFT - 5}" y="{y + 4:.1f}" text-anchor="end">{tick:g}</text>')
    line = " ".join(f"{x},{y}" for name, (x, y) in points.items() if name != peer)
    marks.append(f'<text x="{LEFT}" y="{HEIGHT - 8}">Test macro-F1 against total seconds</text>')
    marks.append(f'<polyline points="{line}" fill="none" stroke="steelblue"/>')
    for name, (x, y) in points.items():
        marks.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{"darkorange" if name == peer else "steelblue"}"/>')
        marks.append(f'<text x="{x + 7:.1f}" y="{y + 4:.1f}">{name}</text>')
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH * 3 // 2}" font-family="sans-serif" font-size="10"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *marks, "</svg>\n"])
