"""A summary of what a run will do. A run prints it as a header, and a dry run returns it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from candle_cli.errors import counted
from candle_cli.runtime.devices import device_name
from candle_cli.runtime.progress import format_table
from candle_cli.training.trainer import TrainingRun


def summarise(run: TrainingRun, memory: float | None, seconds: Sequence[float]) -> dict[str, Any]:
    """`memory` is the size in GiB of the GPU that was planned for, if it is not this machine's.

    `seconds` has the time of one step of each stage, if it was measured.
    """
    recipe, trainer, data = run.recipe, run.trainer, run.data
    stages: list[dict[str, Any]] = [
        {
            "name": each.stage.name,
            "crop": each.stage.crop,
            "steps": len(each.steps),
            "batch": each.stage.batch,
            "crops_per_image": each.crops_per_image,
            **asdict(run.plans[number]),
            "hours": len(each.steps) * seconds[number] / 3600 if seconds else None,
        }
        for number, each in enumerate(run.stages)
    ]
    return {
        "recipe": recipe.name,
        "network": recipe.model.network.kind,
        "parameters": sum(weight.numel() for weight in trainer.model.parameters()),
        "encoder": recipe.model.encoder.name if recipe.model.uses_encoder else None,
        "data": list(data.names),
        "pairs": data.counts,
        "validation": {name: len(source) for name, source in data.validation.items()},
        "best_metric": recipe.best_metric,
        "device": f"a GPU of {memory:g} GiB" if memory else device_name(trainer.device),
        "devices": run.group.world_size,
        "precision": trainer.precision,
        "steps": run.total_steps,
        "hours": sum(stage["hours"] for stage in stages) if seconds else None,
        "stages": stages,
        "workers": None if memory else run.workers,
        "problems": run.problems,
    }


def header_lines(run: dict[str, Any]) -> list[str]:
    """`run` is what `summarise` returns."""
    guide = f", guided by {run['encoder']}" if run["encoder"] else ""
    parts = f" ({' + '.join(map(str, run['pairs']))})" if len(run["pairs"]) > 1 else ""
    held_out = ", ".join(f"{count} of {name}" for name, count in run["validation"].items())
    first = next(iter(run["validation"]), None)
    choice = f"{held_out}; best by {run['best_metric']} on {first}" if first else "none"
    hours = f", about {run['hours']:.3g} hours without validation" if run["hours"] else ""
    workers = f", {counted(run['workers'], 'loader worker')} per device" if run["workers"] else ""
    if run["workers"] == 0 and run["device"] != "cpu":
        workers = ", no loader workers (slow: give each GPU several CPU cores)"
    return [
        f"recipe      {run['recipe']}: {run['steps']:,} steps{hours}",
        f"network     {run['network']}, {run['parameters']:,} parameters{guide}",
        f"data        {', '.join(run['data'])}: {counted(sum(run['pairs']), 'pair')}{parts}",
        f"validation  {choice}",
        f"device      {run['devices']} × {run['device']}, {run['precision']}{workers}",
        *stage_lines(run["stages"]),
    ]


def stage_lines(stages: Sequence[dict[str, Any]]) -> list[str]:
    columns = {
        "stage": [stage["name"] for stage in stages],
        "crop": [str(stage["crop"]) for stage in stages],
        "steps": [f"{stage['steps']:,}" for stage in stages],
        "batch": [str(stage["batch"]) for stage in stages],
        "micro-batch": [str(stage["micro_batch"]) for stage in stages],
        "checkpointing": ["yes" if stage["checkpoint_activations"] else "no" for stage in stages],
    }
    if any(stage["crops_per_image"] > 1 for stage in stages):
        columns["crops per image"] = [str(stage["crops_per_image"]) for stage in stages]
    for title, key, form in (("GiB", "gigabytes", ".1f"), ("hours", "hours", ".3g")):
        if any(stage[key] for stage in stages):
            columns[title] = [format(stage[key], form) if stage[key] else "-" for stage in stages]
    return format_table(list(columns), zip(*columns.values(), strict=True))
