from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say, showing_progress

if TYPE_CHECKING:
    from candle_cli.training.trainer import Outcome


def train(
    data: Annotated[list[Path], Argument(help="Data sets, raw or prepared.")],
    output: options.OutputFolder,
    recipe: Annotated[
        str,
        Option(
            metavar="NAME|FILE", help="color, white, ablation, densesr, smoke, ... or a TOML file."
        ),
    ],
    overrides: options.Overrides = None,
    init: Annotated[str | None, Option(metavar="WEIGHTS", help="Start from these weights.")] = None,
    device: options.Device = "auto",
    devices: options.Devices = 1,
    nodes: Annotated[int, Option(min=1, metavar="N", help="Machines, under SLURM.")] = 1,
    workers: Annotated[
        int | None, Option(min=0, metavar="N", help="Loader processes per device.")
    ] = None,
    resume: options.Resume = False,
    metric_weights: options.MetricWeights = None,
    as_json: options.Json = False,
) -> None:
    """Train a model. Ctrl-C saves and stops."""
    from candle_cli.checkpoints.loading import open_checkpoint
    from candle_cli.training import launch
    from candle_cli.training.recipe_files import load_recipe

    settings = load_recipe(recipe, overrides or ())
    start = open_checkpoint(init) if init else None
    machine = launch.RunOptions(device, devices, nodes, workers, resume, metric_weights)
    with showing_progress() as progress:
        outcome = launch.train(data, output, settings, start, machine, progress)
    if outcome is None:
        return
    if as_json:
        print_json(asdict(outcome) | {"output": str(output)})
    elif outcome.finished:
        best = outcome.best
        print(
            f"Trained {outcome.steps} steps. Best validation: {best['psnr']:.2f} dB, SSIM "
            f"{best['ssim']:.4f}, at step {best['step']}, in {output / 'best.safetensors'}"
        )
    report_ending(outcome)


def report_ending(outcome: "Outcome") -> None:
    if outcome.skipped:
        say(f"note: {outcome.skipped} steps were skipped, because their loss was not finite")
    if not outcome.finished:
        say(f"Stopped and saved after step {outcome.steps}. Add --resume to the command to go on.")
        raise Exit(1)
