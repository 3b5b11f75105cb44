from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.console import say_loading
from candle_cli.cli.train import report_ending
from candle_cli.errors import counted
from candle_cli.retrieval.options import SearchOptions
from candle_cli.runtime.progress import Progress, format_table
from candle_cli.training.options import RunOptions


@command
def finetune(
    progress: Progress,
    data: Annotated[list[Path], Argument(help="Training sets to retrieve from.")],
    targets: Annotated[Path, Option(metavar="DIR", help="The unlabelled images to do well on.")],
    output: options.OutputFolder,
    weights: options.Weights = None,
    *,
    search: SearchOptions,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Optimiser steps. By default, 200.")
    ] = None,
    overrides: options.Overrides = None,
    run: RunOptions,
    assets: Assets,
) -> Output | None:
    """Finetune on the training pairs that look most like the test inputs."""
    say_loading("the model and the data")
    from candle_cli.retrieval.finetune import run_finetuning
    from candle_cli.training.summary import stage_lines

    result = run_finetuning(
        data,
        targets,
        output,
        weights,
        steps=steps,
        overrides=overrides or (),
        assets=assets,
        search=search,
        options=run,
        progress=progress,
    )
    if result is None:
        return None

    summary, outcome = result
    found = (
        f"Retrieved {summary['retrieved']} of {counted(summary['pool'], 'pair')} for "
        f"{counted(summary['targets'], 'target')}"
    )
    if outcome is None:  # It was a dry run.
        nearest = (row for row in summary["neighbours"] if row["rank"] == 1)
        rows = [(row["target"], row["pair"], f"{row['similarity']:.2f}") for row in nearest]
        table = format_table(("target", "nearest pair", "similarity"), rows) if rows else []
        return Output(summary, [found, *table, *stage_lines(summary["stages"])])

    report_ending(asdict(outcome), progress)
    lines = [f"{found}; see {output / 'neighbours.png'}"]
    lines += _score_table(summary["before"], summary["after"]) if summary["after"] else []
    if outcome.finished:
        lines.append(f"Wrote {output / 'last.safetensors'}")
        if outcome.best != outcome.last:
            step, best = outcome.best["step"], output / "best.safetensors"
            lines.append(f"Validation was better at step {step}, which is in {best}")
    return Output(summary, lines, has_failed=not outcome.finished)


def _score_table(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The first data set's validation scores."""
    names = [name for name in before if f"input_{name}" in before] or ["psnr", "ssim", "colour"]
    inputs = {name: before.get(f"input_{name}") for name in names}
    rows = [
        (when, *("-" if scores[name] is None else f"{scores[name]:.4f}" for name in names))
        for when, scores in (("inputs", inputs), ("before", before), ("after", after))
    ]
    return format_table((counted(int(after["count"]), "held-out image"), *names), rows)
