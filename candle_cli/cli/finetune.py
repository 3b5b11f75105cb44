from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, showing_progress
from candle_cli.cli.train import report_ending
from candle_cli.errors import counted


def finetune(
    data: Annotated[list[Path], Argument(help="Training sets to retrieve from.")],
    targets: Annotated[Path, Option(metavar="DIR", help="The unlabelled images to do well on.")],
    output: options.OutputFolder,
    weights: options.Weights = None,
    top_k: Annotated[int, Option(min=1, metavar="K", help="Neighbours for each target.")] = 10,
    per_scene: Annotated[
        int, Option(min=1, metavar="N", help="How many of them one scene may supply.")
    ] = 3,
    clip: Annotated[
        str | None, Option(metavar="NAME|FILE|none", help="By default, OpenAI's ViT-B/16.")
    ] = None,
    clip_weight: Annotated[
        float, Option(min=0, max=1, metavar="W", help="CLIP's share of the similarity.")
    ] = 0.5,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Optimiser steps. By default, 200.")
    ] = None,
    overrides: options.Overrides = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Stop after neighbours.csv and its contact sheet.")
    ] = False,
    encoder_weights: options.EncoderWeights = None,
    device: options.Device = "auto",
    devices: options.Devices = 1,
    resume: options.Resume = False,
    metric_weights: options.MetricWeights = None,
    as_json: options.Json = False,
) -> None:
    """Finetune on the training pairs that look most like the test inputs."""
    from candle_cli.checkpoints.loading import open_checkpoint
    from candle_cli.metrics.protocols import METRICS
    from candle_cli.retrieval import finetune as finetuning
    from candle_cli.retrieval.search import SearchOptions
    from candle_cli.training.launch import RunOptions

    checkpoint = open_checkpoint(weights).relocated(encoder_weights)
    recipe = finetuning.finetuning_recipe(
        checkpoint, [*([f"stages.0.steps={steps}"] if steps else []), *(overrides or [])]
    )
    searching = SearchOptions(top_k, per_scene, clip or SearchOptions.clip, clip_weight)
    machine = RunOptions(device, devices, resume=resume, metric_weights=metric_weights)
    with showing_progress() as progress:
        result = finetuning.finetune(
            data,
            targets,
            output,
            checkpoint,
            recipe,
            searching,
            machine,
            dry_run=dry_run,
            progress=progress,
        )
    if result is None:
        return

    found, outcome = result.found, result.outcome
    after = (
        {key: outcome.last[key] for key in result.before or ()}
        if outcome and outcome.finished
        else None
    )
    if as_json:
        counts = {
            "targets": len(found.targets),
            "pool": len(found.pool),
            "retrieved": len(found.retrieved),
        }
        print_json(
            {
                "output": str(output),
                **counts,
                "embedded": found.embedded,
                "before": result.before,
                "after": after,
            }
        )
    else:
        print(
            f"Retrieved {len(found.retrieved)} of {counted(len(found.pool), 'pair')} for "
            f"{counted(len(found.targets), 'target')}; see {output / 'neighbours.png'}"
        )
        if result.before and after:
            names = ("psnr", "ssim", "colour")
            print_table(
                (
                    counted(int(after["count"]), "held-out image"),
                    *(METRICS[name].title for name in names),
                ),
                [
                    (when, *(METRICS[name].show(scores[name]) for name in names))
                    for when, scores in (("before", result.before), ("after", after))
                ],
            )
            print(f"Wrote {output / 'last.safetensors'}")
    if outcome:
        report_ending(outcome)
