"""Draws test scores against time, as SVG."""

from snugfit.reporting.charts import BOTTOM, HEIGHT, LEFT, RIGHT, TOP, WIDTH, Series, chart


def drawn(runs: dict[str, tuple[float, float]], peer: str) -> str:
    """`runs` has the seconds and the score of each. A line joins all but the peer's."""
    names = sorted(runs, key=runs.get)
    plot = chart("", "seconds", [Series("", *zip(*map(runs.get, names), strict=True))])
    points = dict(zip(names, plot["series"][0]["points"], strict=True))
    line = " ".join(f"{x},{y}" for name, (x, y) in points.items() if name != peer)
    marks = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="gray"/>',
        *(f'<text x="{x}" y="{BOTTOM + 15}" text-anchor="middle">{tick}</text>' for x, tick in plot["x_ticks"]),
        *(f'<text x="{LEFT - 5}" y="{y + 4}" text-anchor="end">{tick}</text>' for y, tick in plot["y_ticks"]),
        f'<text x="{LEFT}" y="{HEIGHT - 8}">Test macro-F1, against seconds from the command</text>',
        f'<polyline points="{line}" fill="none" stroke="steelblue"/>',
    ]
    for name, (x, y) in points.items():
        marks += [
            f'<circle cx="{x}" cy="{y}" r="4" fill="{"darkorange" if name == peer else "steelblue"}"/>',
            f'<text x="{x + 7:.1f}" y="{y + 4:.1f}">{name}</text>',
        ]
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH * 3 // 2}" font-family="sans-serif" font-size="10"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *marks, "</svg>\n"])
