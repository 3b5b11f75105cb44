"""`curves.png`: the loss, each data set's validation score, and the learning rate."""

from collections.abc import Sequence
from typing import Any

from candle_cli.metrics.metric import Metric
from candle_cli.reports.plots import as_png, literal, new_figure
from candle_cli.training.history import Row


def draw_curves(history: Sequence[Row], metric: Metric, sets: Sequence[str]) -> bytes:
    figure, (loss, score, rate) = new_figure(3)
    for stage in dict.fromkeys(row["stage"] for row in history):
        rows = [row for row in history if row["stage"] == stage]
        _plot(loss, rows, "loss", label=literal(stage))
        _plot(rate, rows, "rate")
    for number, name in enumerate(sets):
        prefix = f"{name}/" if number else ""
        line = _plot(score, history, prefix + metric.name, label=literal(name))
        _plot(score, history, f"{prefix}input_{metric.name}", ":", color=line.get_color())
    loss.set(title="Training loss", xlabel="step")
    score.set(title=f"Validation {literal(metric.title)} (dotted: the inputs)", xlabel="step")
    rate.set(title="Learning rate", xlabel="step")
    for axis in (loss, score) if sets else (loss,):
        axis.legend(frameon=False)
    return as_png(figure)


def _plot(axis: Any, history: Sequence[Row], key: str, style: str = ".-", **options: Any) -> Any:
    rows = [row for row in history if key in row]
    return axis.plot([row["step"] for row in rows], [row[key] for row in rows], style, **options)[0]
