"""How every report prints: as text in a terminal, and as HTML in a notebook."""

import abc
import html
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_MAX_ROWS = 40


class Table(NamedTuple):
    """Rows with the most telling first, or in the tree's order if none stands out."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    summary: str

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if not i or any(row[i] for row in self.rows)]
        header, *rows = ([row[i] for i in kept] for row in (self.header, *self.rows))
        return self._replace(header=header, rows=rows)


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _printable(cell: str) -> str:
    return cell if cell.isprintable() else repr(cell)


class Report(abc.ABC):
    """A result that prints as a table."""

    @abc.abstractmethod
    def _table(self) -> Table: ...

    def to_text(self, max_rows: int | None = _MAX_ROWS) -> str:
        """The table as text, cut after `max_rows` rows. None gives all of them."""
        table = self._table()
        rows = [[_printable(cell) for cell in row] for row in table.rows[:max_rows]]
        widths = [max(map(len, column)) for column in zip(table.header, *rows)]
        lines = [table.title]
        for first, *rest in (table.header, ["-" * width for width in widths], *rows):
            lines.append("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
        if hidden := len(table.rows) - len(rows):
            lines.append(f"... and {hidden:,} more rows: print(report.to_text(max_rows=None))")
        return "\n".join([*lines, table.summary])

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        table = self._table()

        def row(cells: Sequence[str], tag: str) -> str:
            first, *rest = (html.escape(_printable(cell)) for cell in cells)
            others = "".join(f"<{tag}>{cell}</{tag}>" for cell in rest)
            # In <code>, a notebook does not typeset the $...$ in a path.
            return f'<tr><{tag} style="text-align:left"><code>{first}</code></{tag}>{others}</tr>'

        return (
            f"<p><b>{html.escape(table.title)}</b></p>"
            '<div style="max-height:30em;overflow:auto"><table>'
            f"<thead>{row(table.header, 'th')}</thead>"
            f"<tbody>{''.join(row(cells, 'td') for cells in table.rows)}</tbody>"
            f'</table></div><pre style="white-space:pre-wrap">{html.escape(table.summary)}</pre>'
        )


class PathReport(Report, Mapping[str, T]):
    """A report that also maps each leaf's path to its entry."""

    def __init__(self, entries: dict[str, T]) -> None:
        self._entries = entries

    def __getitem__(self, path: str) -> T:
        return self._entries[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
