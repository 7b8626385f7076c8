"""Line charts as SVG text, for the report. No plotting library is needed."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle
from statistics import fmean

Points = Sequence[tuple[float, float]]

BINS = 150  # the most points in a line
COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")


def binned(points: Points) -> Points:
    """The finite points, with neighbours averaged so that at most BINS are left."""
    points = [(x, y) for x, y in points if math.isfinite(y)]
    size = max(1, math.ceil(len(points) / BINS))
    bins = [points[start : start + size] for start in range(0, len(points), size)]
    return [(fmean(x for x, _ in bin_), fmean(y for _, y in bin_)) for bin_ in bins]


def ticks(values: Sequence[float], least_gap: float = 0.0) -> list[float]:
    """Round numbers that enclose the values.

    >>> ticks([3, 38]), ticks([0, 0])
    ([0, 10, 20, 30, 40], [0.0, 0.2, 0.4, 0.6, 0.8, 1.0])
    """
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-12):
        low, high = min(low, 0), max(high, 0) if abs(high) > 1e-12 else 1
    rough = max((high - low) / 5, least_gap)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [round(n * gap, 15) for n in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def line_chart(title: str, series: Mapping[str, Points], x_label: str = "RL step") -> str:
    """An SVG that stands alone, with a line for each named series of (x, y). Empty if there is nothing to draw."""
    lines = {name: kept for name, points in series.items() if (kept := binned(points))}
    if not lines:
        return ""
    whole_steps = all(x == int(x) for points in series.values() for x, _ in points)
    xs = ticks([x for points in lines.values() for x, _ in points], least_gap=whole_steps)
    ys = ticks([y for points in lines.values() for _, y in points])

    def text(x: float, y: float, words: str, attributes: str = "") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'

    marks = [text(12, 22, title, 'font-size="14" font-weight="600" fill="#0f172a"')]
    left, right, top, legend_x = 50, 334, 42, 12.0
    for name, colour in zip(lines, cycle(COLOURS)) if list(lines) != [""] else ():
        width = 24 + 6.2 * len(name)
        if legend_x > 12 and legend_x + width > 360:
            legend_x, top = 12, top + 15
        marks += [text(legend_x, top, "●", f'fill="{colour}"'), text(legend_x + 13, top, name)]
        legend_x += width
    top += 16 if legend_x > 12 else 0
    bottom = max(210, top + 120)

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return round(left + across * (right - left), 1), round(bottom - up * (bottom - top), 1)

    for y in ys:
        height = at(0, y)[1]
        marks.append(f'<path d="M{left} {height}H{right}" stroke="{"#e8ecf1" if y else "#b6c0cd"}"/>')
        marks.append(text(left - 7, height + 4, f"{y:,g}", 'text-anchor="end"'))
    marks += [text(at(x, 0)[0], bottom + 17, f"{x:,g}", 'text-anchor="middle"') for x in xs]
    marks.append(text((left + right) / 2, bottom + 33, x_label, 'text-anchor="middle"'))
    for points, colour in reversed(list(zip(lines.values(), cycle(COLOURS)))):  # the first series on top
        places = [at(x, y) for x, y in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        marks.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.7"/>')
        marks += [f'<circle cx="{x}" cy="{y}" r="2.8" fill="{colour}"/>' for x, y in places if len(places) <= 15]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 360 {bottom + 42}" role="img" '
        f'aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="11" fill="#566276" '
        f'stroke-linejoin="round"><rect width="100%" height="100%" fill="#fff"/>{"".join(marks)}</svg>'
    )
