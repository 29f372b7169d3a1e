"""Rows of text as a table, for a terminal or a notebook. The first row is the heading."""

import html
from collections.abc import Collection, Sequence

Rows = Sequence[Sequence[str]]


def text_table(rows: Rows, right: Collection[int] = ()) -> str:
    """Aligned columns, those numbered in `right` to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def html_table(rows: Rows, right: Collection[int] = (), caption: str = "") -> str:
    """The same as HTML, in which every cell stays text."""

    def line(row: Sequence[str], tag: str) -> str:
        cells = (
            f'<{tag} style="text-align:{"right" if at in right else "left"}">'
            f"{html.escape(printable(cell))}</{tag}>"
            for at, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    # The classes keep a notebook from reading what lies between two dollar signs as a formula.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f'<caption style="caption-side:bottom;text-align:left">{html.escape(caption)}</caption>'
        f"<thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    )


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file cannot steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def byte_count(size: float) -> str:
    """A number of bytes in the unit that suits it."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size:.0f} bytes"
