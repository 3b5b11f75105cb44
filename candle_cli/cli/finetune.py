from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, say_loading, showing_progress
from candle_cli.cli.train import report_ending
from candle_cli.doubts import allowing
from candle_cli.errors import counted
from candle_cli.retrieval.options import SearchOptions
from candle_cli.training.options import RunOptions


@options.with_flags
def finetune(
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
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Finetune on the training pairs that look most like the test inputs."""
    say_loading("the model and the data")
    from candle_cli.retrieval.finetune import run_finetuning
    from candle_cli.training.summary import stage_lines

    with allowing(allow), showing_progress() as progress:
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
        return

    summary, outcome = result
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary, output)
        if run.dry_run:
            print("\n".join(stage_lines(summary["stages"])))
        if outcome and outcome.finished:
            print(f"Wrote {output / 'last.safetensors'}")
            if outcome.best != outcome.last:
                best = output / "best.safetensors"
                print(f"Validation was better at step {outcome.best['step']}, which is in {best}")
    if outcome:
        report_ending(asdict(outcome))


def _print_summary(summary: dict[str, Any], output: Path) -> None:
    sheet = "" if "neighbours" in summary else f"; see {output / 'neighbours.png'}"
    print(
        f"Retrieved {summary['retrieved']} of {counted(summary['pool'], 'pair')} for "
        f"{counted(summary['targets'], 'target')}{sheet}"
    )
    if nearest := [row for row in summary.get("neighbours", ()) if row["rank"] == 1]:
        rows = [(row["target"], row["pair"], f"{row['similarity']:.2f}") for row in nearest]
        print_table(("target", "nearest pair", "similarity"), rows)
    if summary["after"]:
        _print_scores(summary["before"], summary["after"])


def _print_scores(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Print the first data set's validation scores."""
    names = [name for name in before if f"input_{name}" in before] or ["psnr", "ssim", "colour"]
    inputs = {name: before.get(f"input_{name}") for name in names}
    print_table(
        (counted(int(after["count"]), "held-out image"), *names),
        [
            (when, *("-" if scores[name] is None else f"{scores[name]:.4f}" for name in names))
            for when, scores in (("inputs", inputs), ("before", before), ("after", after))
        ],
    )
