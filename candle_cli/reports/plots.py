"""Helpers for charts. They do not use pyplot, so they need no display."""

import io
from collections.abc import Sequence
from typing import Any


def new_figure(columns: int, height: float = 3.2) -> tuple[Any, Sequence[Any]]:
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure((4.4 * columns, height), layout="constrained")
    axes = figure.subplots(1, columns, squeeze=False)[0]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, list(axes)


def as_png(figure: Any, dpi: int = 100) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def literal(text: str) -> str:
    """Escape a user's text for a label. Matplotlib reads `$` as the start of a formula."""
    return text.replace("$", r"\$")
