"""Turns sentences, bars and tables into lines for one console, so that they can be counted.

Users' text never passes through Rich's markup.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from recorders._text import printable

Cell = Text | str

_EIGHTHS = " ▏▎▍▌▋▊▉"
_ELLIPSIS = "…"
_COLUMN_GAP = 2
#: A flexible column narrows no further than this.
_LEAST_FLEXIBLE_WIDTH = 12
_LEAST_WRAP_WIDTH = 10


@dataclass(frozen=True)
class Column:
    """One column of a table."""

    heading: str = ""
    justify: Literal["left", "right"] = "left"
    #: Whether this is the column that narrows when the table is wider than the screen.
    flexible: bool = False


class Screen:
    """Lays out lines for one console."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.width = console.width
        self._has_blocks = console.is_terminal and not console.options.ascii_only
        # In a pipe a sentence stays on one line, where grep can find it.
        self._wraps = console.is_terminal or "COLUMNS" in os.environ

    def text(self, words: object, style: str = "") -> Text:
        """Return any text in a form that this console can print and will not act on."""
        encoding = self.console.encoding
        return Text(printable(words).encode(encoding, "backslashreplace").decode(encoding), style)

    def sentence(self, *parts: Cell, indent: int = 0) -> list[Text]:
        """Wrap the parts as one sentence, and indent the lines after its first."""
        whole = Text.assemble(*map(self._cell, parts))
        if not self._wraps or whole.cell_len <= self.width:
            return [whole]
        first, *rest = whole.wrap(self.console, max(_LEAST_WRAP_WIDTH, self.width - indent))
        return [first, *(Text.assemble(" " * indent, line) for line in rest)]

    def labelled(self, label: str, style: str, words: str) -> list[Text]:
        """Return a sentence that starts with a bold label."""
        return self.sentence(self.text(f"{label}: ", f"bold {style}"), words, indent=2)

    def listing(self, items: Sequence[str]) -> list[Text]:
        """Join items with commas, breaking lines only between two of them."""
        lines = [Text()]
        for item in map(self.text, items):
            if lines[-1]:
                lines[-1].append(", ")
                if lines[-1].cell_len + item.cell_len >= self.width:
                    lines.append(Text())
            lines[-1].append(item)
        return lines

    def bar(self, share: float, width: int, style: str) -> Text:
        """Draw a share of that many cells."""
        share = min(1.0, share)
        if not self._has_blocks:
            return Text(("#" * round(share * width)).ljust(width), style)
        eighths = max(1, round(share * width * 8)) if share > 0 else 0
        full, part = divmod(eighths, 8)
        return Text(("█" * full + _EIGHTHS[part].strip()).ljust(width), style)

    def table(self, columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> list[Text]:
        """Lay out a table, one line a row. A column with no text in any row is left out."""
        if not rows:
            return []
        has_headings = any(column.heading for column in columns)
        table = Table(
            box=None, padding=(0, 1), pad_edge=False, show_header=has_headings, header_style=""
        )
        shown: list[list[Text]] = []
        full_width = -_COLUMN_GAP
        spare_width = 0
        for column, values in zip(columns, zip(*rows, strict=True), strict=True):
            cells = [self._cell(value) for value in values]
            if not any(cells):
                continue
            heading = self.text(column.heading, "dim" if shown else "bold")
            for cell in (heading, *cells):
                cell.no_wrap = True
            # Rich narrows only the columns that may wrap. Their cells do not, so they are cut.
            table.add_column(heading, justify=column.justify, no_wrap=not column.flexible)
            shown.append(cells)
            width = max(cell.cell_len for cell in (heading, *cells))
            full_width += width + _COLUMN_GAP
            if column.flexible:
                spare_width += max(0, width - _LEAST_FLEXIBLE_WIDTH)
        for row in zip(*shown, strict=True):
            table.add_row(*row)
        # A number is never cut: on a very narrow screen, the line runs over.
        width = max(self.width, full_width - spare_width) if self._wraps else full_width
        return self._lines(table, width)

    def show(self, lines: Sequence[Text]) -> None:
        """Print the lines as they are."""
        for line in lines:
            line.rstrip()
        self.console.print(Text("\n").join(lines), soft_wrap=True, highlight=False)

    def _cell(self, value: Cell) -> Text:
        return value if isinstance(value, Text) else self.text(value)

    def _lines(self, table: Table, width: int) -> list[Text]:
        options = self.console.options.update(width=width, height=None, highlight=False)
        ellipsis = "~" if options.ascii_only else _ELLIPSIS
        return [
            Text.assemble(
                *((part.text.replace(_ELLIPSIS, ellipsis), part.style or "") for part in line)
            )
            for line in self.console.render_lines(table, options, pad=False)
        ]


def joined(blocks: Sequence[Sequence[Text]], *, spaced: bool = True) -> list[Text]:
    """Return the lines of all blocks, with an empty line between two if `spaced`."""
    lines: list[Text] = []
    for block in filter(None, blocks):
        if lines and spaced:
            lines.append(Text())
        lines += block
    return lines
