"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns of numbers are aligned to the right, and others to the left. None is a dash."""
    columns = []
    for index, title in enumerate(header):
        cells = [row[index] for row in rows]
        texts = [title, *map(_format_cell, cells)]
        align = str.rjust if all(cell is None or isinstance(cell, Real) for cell in cells) else str.ljust
        columns.append([align(text, max(map(len, texts))) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.3f}" if abs(cell) >= 0.1 or cell == 0 else f"{cell:#.3g}"
    return "-" if cell is None else str(cell)
