from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, say_loading, showing_progress
from candle_cli.cli.train import Memory, Nodes, Overwrite, Workers, check_memory, report_ending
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
    memory: Memory = None,
    code: options.Code = None,
    encoder_weights: options.EncoderWeights = None,
    depth_model: options.DepthModel = None,
    device: options.Device = "auto",
    devices: options.Devices = 1,
    nodes: Nodes = 1,
    workers: Workers = None,
    compiled: options.Compiled = False,
    resume: options.Resume = False,
    overwrite: Overwrite = False,
    metric_weights: options.MetricWeights = None,
    as_json: options.Json = False,
) -> None:
    """Finetune on the training pairs that look most like the test inputs."""
    check_memory(memory, dry_run)
    say_loading("the model and the data")
    from candle_cli.checkpoints.bundled import find_weights
    from candle_cli.checkpoints.loading import open_checkpoint
    from candle_cli.retrieval import finetune as finetuning
    from candle_cli.retrieval.search import SearchOptions
    from candle_cli.training.continuation import locations, resumed_recipe
    from candle_cli.training.dry_run import plan_for_card
    from candle_cli.training.launch import RunOptions, build_model
    from candle_cli.training.summary import describe_stages, stage_lines

    searching = SearchOptions(top_k, per_scene, clip or SearchOptions.clip, clip_weight)
    machine = RunOptions(
        device, devices, nodes, workers, resume, metric_weights, overwrite, compiled
    )
    changes = [f"stages.0.steps={steps}"] if steps else []
    changes += [*(overrides or ()), *locations(encoder_weights, depth_model)]
    with showing_progress() as progress:
        checkpoint = open_checkpoint(weights, encoder_weights, depth_model, progress=progress)
        if saved := machine.saved_in(output):
            recipe = resumed_recipe(saved[0].recipe, None, changes, code or ())
        else:
            recipe = finetuning.finetuning_recipe(checkpoint, changes, code or ())
        plan = []
        if memory:
            model = build_model(recipe, recipe.model.meta_encoder(), checkpoint)
            refines = checkpoint.config.refiner is not None
            plan = plan_for_card(recipe, model, memory, devices * nodes, refines, progress)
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
            also_read=[find_weights(weights)],
            saved=saved,
        )
    if result is None:
        return

    found, outcome, before = result.found, result.outcome, result.before or None
    after = None
    if before and outcome and outcome.finished:
        after = {key: outcome.last.get(key) for key in before}
    stages = describe_stages(recipe, plan, len(found.pool)) if plan else {}
    if as_json:
        counts = {key: len(getattr(found, key)) for key in ("targets", "pool", "retrieved")}
        scores = {"embedded": found.embedded, "before": before, "after": after}
        print_json({"output": str(output), **counts, **scores, **stages})
    else:
        print(
            f"Retrieved {len(found.retrieved)} of {counted(len(found.pool), 'pair')} for "
            f"{counted(len(found.targets), 'target')}; see {output / 'neighbours.png'}"
        )
        if stages:
            print("\n".join(stage_lines(stages["stages"])))
        if before and after:
            _print_scores(before, after)
        if outcome and outcome.finished:
            print(f"Wrote {output / 'last.safetensors'}")
    if outcome:
        report_ending(asdict(outcome))


def _print_scores(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Of the first data set."""
    names = [name for name in before if f"input_{name}" in before] or ["psnr", "ssim", "colour"]
    inputs = {name: before.get(f"input_{name}") for name in names}
    print_table(
        (counted(int(after["count"]), "held-out image"), *names),
        [
            (when, *("-" if scores[name] is None else f"{scores[name]:.4f}" for name in names))
            for when, scores in (("inputs", inputs), ("before", before), ("after", after))
        ],
    )
