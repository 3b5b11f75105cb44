"""Charts. They use matplotlib's figures alone, so they need no display."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from candle_cli.runtime.files import write_bytes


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


def plot_curves(history: Sequence[dict[str, Any]], path: Path) -> None:
    titles = {"loss": "Training loss", "psnr": "Validation PSNR (dB)", "rate": "Learning rate"}
    figure, axes = new_figure(len(titles))
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        for stage in dict.fromkeys(row["stage"] for row in history):
            rows = [row for row in history if row["stage"] == stage and key in row]
            axis.plot(
                [row["step"] for row in rows],
                [row[key] for row in rows],
                ".-",
                label=literal(stage),
            )
        axis.set(title=title, xlabel="step")
    axes[0].legend(frameon=False)
    write_bytes(path, as_png(figure))
