"""What a run is going to do: the header of a real run, and the result of a dry one."""

from collections.abc import Sequence
from typing import Any

from candle_cli.errors import counted
from candle_cli.models.model import Model
from candle_cli.training.plan import Fit
from candle_cli.training.recipe import Recipe
from candle_cli.training.schedule import schedule_stages
from candle_cli.training.training_data import TrainingData


def describe_stages(
    recipe: Recipe, plan: Sequence[Fit], pair_count: int, seconds: Sequence[float] = ()
) -> dict[str, Any]:
    """`seconds` are those of one step of each stage, if they were measured."""
    scheduled = schedule_stages(recipe.stages, pair_count)
    hours = [len(each.steps) * step / 3600 for each, step in zip(scheduled, seconds, strict=False)]
    stages = [
        {
            "name": each.stage.name,
            "crop": each.stage.crop,
            "steps": len(each.steps),
            "batch": each.stage.batch,
            "micro_batch": fit.micro_batch,
            "checkpoint_activations": fit.checkpoint_activations,
            "gigabytes": fit.gigabytes,
            "hours": hours[number] if hours else None,
        }
        for number, (each, fit) in enumerate(zip(scheduled, plan, strict=True))
    ]
    return {"steps": scheduled[-1].steps.stop, "hours": sum(hours) or None, "stages": stages}


def describe_run(
    recipe: Recipe, model: Model, data: TrainingData, device: str, devices: int, precision: str
) -> dict[str, Any]:
    return {
        "recipe": recipe.name,
        "network": recipe.model.network.kind,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "encoder": recipe.model.encoder.name if recipe.model.uses_encoder else None,
        "data": list(data.names),
        "pairs": data.counts,
        "validation": {name: len(source) for name, source in data.validation.items()},
        "best_metric": recipe.best_metric,
        "device": device,
        "devices": devices,
        "precision": precision,
    }


def header_lines(run: dict[str, Any]) -> list[str]:
    """`run` holds the keys of `describe_run` and of `describe_stages`."""
    guide = f", guided by {run['encoder']}" if run["encoder"] else ""
    parts = f" ({' + '.join(map(str, run['pairs']))})" if len(run["pairs"]) > 1 else ""
    held_out = ", ".join(f"{count} of {name}" for name, count in run["validation"].items())
    first = next(iter(run["validation"]), None)
    choice = f"{held_out}; best by {run['best_metric']} on {first}" if first else "none"
    hours = f", about {run['hours']:.3g} hours without validation" if run["hours"] else ""
    return [
        f"recipe      {run['recipe']}: {run['steps']:,} steps{hours}",
        f"network     {run['network']}, {run['parameters']:,} parameters{guide}",
        f"data        {', '.join(run['data'])}: {counted(sum(run['pairs']), 'pair')}{parts}",
        f"validation  {choice}",
        f"device      {run['devices']} × {run['device']}, {run['precision']}",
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
    for title, key, form in (("GiB", "gigabytes", ".1f"), ("hours", "hours", ".3g")):
        if any(stage[key] for stage in stages):
            columns[title] = [format(stage[key], form) if stage[key] else "-" for stage in stages]
    padded = [
        [(cell.ljust if title == "stage" else cell.rjust)(width) for cell in (title, *cells)]
        for title, cells in columns.items()
        for width in [max(map(len, (title, *cells)))]
    ]
    return ["  ".join(row) for row in zip(*padded, strict=True)]
