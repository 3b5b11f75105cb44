"""Charts. They use matplotlib's figures alone, so they need no display."""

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


def as_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def literal(text: str) -> str:
    """A user's text as a label, where dollar signs would start a formula."""
    return text.replace("$", r"\$")
