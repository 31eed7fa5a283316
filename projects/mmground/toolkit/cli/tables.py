"""Tables for the terminal."""

from collections.abc import Container, Sequence


def aligned(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> list[str]:
    """The columns numbered `left` stand to the left, and the others to the right."""
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    cells = ([(str.ljust if n in left else str.rjust)(cell, widths[n]) for n, cell in enumerate(row)] for row in rows)
    return ["  ".join(row).rstrip() for row in cells]
