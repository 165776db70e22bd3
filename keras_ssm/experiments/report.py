"""Tables for the terminal and for notebooks, CSV files, and what all figures share."""

import csv
import html
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

Row = Mapping[str, Any]


def table(rows: Sequence[Row]) -> str:
    """Return rows with the same keys as an aligned Markdown table."""
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def html_table(rows: Sequence[Row]) -> str:
    """Return rows with the same keys as an HTML table in which text stays text."""

    def line(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(str(x))}</{tag}>" for x in cells) + "</tr>"

    body = "".join(line("td", row.values()) for row in rows)
    # The classes keep MathJax from reading a label's dollar signs.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Write rows with the same keys. NaN becomes an empty cell, and text stays text."""

    def cell(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return f"'{value}"
        return "" if isinstance(value, float) and math.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(cell, rows[0]))
        writer.writerows(map(cell, row.values()) for row in rows)


def colours(count: int) -> list[Any]:
    """Return a colour for each of `count` optimizers."""
    palette = [colormaps["tab10"](i) for i in range(10)] + ["black", "gold"]
    return [palette[i % len(palette)] for i in range(count)]


def legend(figure: Figure, handles: Sequence[Any], labels: Iterable[str]) -> None:
    """Put a legend at the right, showing each label exactly as it is."""
    drawn = figure.legend(handles, ["." for _ in handles], loc="outside right center")
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
