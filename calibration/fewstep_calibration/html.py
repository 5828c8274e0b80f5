"""Report pages: one file with no scripts or links. They are built as trees, so text is always escaped."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from xml.etree.ElementTree import Element, tostring

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

# Larger pictures are reduced, which keeps a page to a few megabytes.
MAX_SIDE = 384
DIFFERENCE_GAIN = 4

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1rem 0 }
th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; border-bottom: 1px solid #8884 }
figure { margin: 0 0 1.2rem; font-size: 13px }
figure div { display: flex; gap: .5rem }
figure figure { flex: 0 1 12rem; margin: .2rem 0 0 }
img { width: 100%; display: block }
svg { max-width: 46rem; display: block; font-size: 12px; fill: currentColor }
"""
_WIDTH, _HEIGHT, _MARGIN, _LEGEND = 720, 340, 48, 170


def page(title: str, *blocks: Element) -> str:
    """Return a whole page. Save it as UTF-8."""
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("meta", name="viewport", content="width=device-width"),
        _tag("title", text=title),
        _tag("style", text=_STYLE),
    )
    root = _tag("html", head, _tag("body", _tag("h1", text=title), *blocks), lang="en")
    return f"<!doctype html>\n{tostring(root, encoding='unicode', method='html')}\n"


def heading(text: str) -> Element:
    return _tag("h2", text=text)


def paragraph(text: str) -> Element:
    return _tag("p", text=text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Element:
    body = (_tag("tr", *(_tag("td", text=str(cell)) for cell in row)) for row in rows)
    return _tag("table", _tag("tr", *(_tag("th", text=name) for name in header)), *body)


def gallery(caption: str, pictures: Mapping[str, ArrayLike]) -> Element:
    """Labelled pictures side by side: a reference first, then each other one with its difference from it."""
    (label, reference), *others = ((label, np.asarray(picture, np.uint8)) for label, picture in pictures.items())
    figures = [_figure(label, reference)]
    for label, picture in others:
        difference = np.minimum(DIFFERENCE_GAIN * np.abs(picture.astype(np.int16) - reference), 255)
        figures += [_figure(label, picture), _figure(f"difference \u00d7 {DIFFERENCE_GAIN}", difference)]
    return _tag("figure", _tag("figcaption", text=caption), _tag("div", *figures))


def line_chart(series: Mapping[str, Sequence[tuple[float, float]]], x_label: str, y_label: str) -> Element:
    """A line through the (x, y) points of each named series."""
    xs, ys = (_ticks([point[axis] for points in series.values() for point in points]) for axis in (0, 1))
    left, right, top, bottom = _MARGIN, _WIDTH - _LEGEND, 26, _HEIGHT - _MARGIN

    def place(x: float, y: float) -> tuple[float, float]:
        return float(np.interp(x, (xs[0], xs[-1]), (left, right))), float(np.interp(y, (ys[0], ys[-1]), (bottom, top)))

    parts = [_text(x_label, (left + right) / 2, _HEIGHT - 8, "middle"), _text(y_label, 0, 12)]
    parts += [_text(f"{x:g}", place(x, 0)[0], bottom + 18, "middle") for x in xs]
    for y in ys:
        level = place(0, y)[1]
        parts += [_tag("line", x1=left, x2=right, y1=level, y2=level, stroke="#8884")]
        parts += [_text(f"{y:g}", left - 8, level + 4, "end")]
    for row, ((name, points), colour) in enumerate(zip(series.items(), cycle(_COLOURS))):
        spots = [place(*point) for point in sorted(points)]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
        parts += [_tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2)]
        parts += [_tag("circle", cx=x, cy=y, r=4, fill=colour) for x, y in [*spots, (right + 20, top + 20 * row)]]
        parts += [_text(name, right + 30, top + 20 * row + 4)]
    return _svg(f"{y_label} against {x_label}", _HEIGHT, parts)


def bar_chart(values: Mapping[str, float], label: str) -> Element:
    """A horizontal bar for each named value, none of them negative."""
    left, longest = _WIDTH / 2, max(values.values(), default=0) or 1
    parts = [_text(label, left, 12)]
    for row, (name, value) in enumerate(values.items()):
        y, length = 22 + 18 * row, (left - 64) * value / longest
        parts += [_text(name, left - 8, y + 11, "end"), _text(f"{value:.3g}", left + length + 6, y + 11)]
        parts += [_tag("rect", x=left, y=y, width=length, height=14, fill=_COLOURS[0])]
    return _svg(label, 26 + 18 * len(values), parts)


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = (min(values), max(values)) if min(values) < max(values) else (values[0] - 1, values[0] + 1)
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 7)
    return [at * step for at in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _figure(label: str, pixels: ArrayLike) -> Element:
    image, stream = Image.fromarray(np.asarray(pixels, np.uint8)), io.BytesIO()
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.save(stream, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
    return _tag("figure", _tag("img", src=source, alt=label), _tag("figcaption", text=label))


def _svg(label: str, height: int, parts: Sequence[Element]) -> Element:
    return _tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=label)


def _text(text: str, x: float, y: float, anchor: str = "start") -> Element:
    return _tag("text", text=text, x=x, y=y, text_anchor=anchor)


def _tag(tag: str, /, *children: Element, text: str | None = None, **attributes: str | float) -> Element:
    element = Element(tag)
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{value:.1f}")
    element.text = text
    element.extend(children)
    return element
