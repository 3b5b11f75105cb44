from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say, say_loading, showing_progress

Nodes = Annotated[
    int, Option(min=1, max=4096, metavar="N", help="Machines, under torchrun or srun.")
]
Workers = Annotated[
    int | None, Option(min=0, max=256, metavar="N", help="Loader processes per device.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an earlier run in the output folder.")
]
Memory = Annotated[
    float | None,
    Option(min=1, metavar="GIB", help="With --dry-run: plan for a GPU of this size."),
]


def train(
    data: Annotated[list[Path], Argument(help="Data sets, raw or prepared.")],
    output: options.OutputFolder,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE", help="color, white, ablation, densesr, smoke, ... or a TOML file."
        ),
    ] = None,
    overrides: options.Overrides = None,
    init: Annotated[
        str | None,
        Option(metavar="WEIGHTS", help="Start from these weights. Alone: continue that model."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything and show the plan. Train nothing.")
    ] = False,
    memory: Memory = None,
    device: options.Device = "auto",
    devices: options.Devices = 1,
    nodes: Nodes = 1,
    workers: Workers = None,
    compiled: options.Compiled = False,
    resume: options.Resume = False,
    overwrite: Overwrite = False,
    code: options.Code = None,
    encoder_weights: options.EncoderWeights = None,
    depth_model: options.DepthModel = None,
    metric_weights: options.MetricWeights = None,
    as_json: options.Json = False,
) -> None:
    """Train a model. Ctrl-C saves and stops."""
    if not (recipe or init or resume):
        raise BadParameter("name one, or a model to continue with --init", param_hint="--recipe")
    check_memory(memory, dry_run)
    say_loading("the data and the model")
    from candle_cli.checkpoints.assets import Assets
    from candle_cli.training.setup import RunOptions, run_training
    from candle_cli.training.summary import header_lines

    run_options = RunOptions(
        device=device,
        devices=devices,
        nodes=nodes,
        workers=workers,
        resume=resume,
        overwrite=overwrite,
        compiled=compiled,
        metric_weights=metric_weights,
        dry_run=dry_run,
        memory=memory,
    )
    with showing_progress() as progress:
        result = run_training(
            data,
            output,
            recipe,
            overrides=overrides or (),
            init=init,
            assets=Assets(encoder_weights, depth_model, code or ()),
            options=run_options,
            progress=progress,
        )
    if result is None:
        return
    if as_json:
        print_json(result)
    elif dry_run:
        print("\n".join(header_lines(result)))
    elif result["finished"]:
        print(f"Trained {result['steps']} steps. {_best_validation(result, output)}")
    if not dry_run:
        report_ending(result)


def check_memory(memory: float | None, dry_run: bool) -> None:
    if memory and not dry_run:
        raise BadParameter("it only plans; add --dry-run", param_hint="--memory")


def _best_validation(result: dict[str, Any], output: Path) -> str:
    if not (best := result["best"]):
        return f"Nothing was held out, so nothing was scored; see {output / 'last.safetensors'}"
    name, psnr = result["best_metric"], best["psnr"]
    scores = f"{psnr:.2f} dB, SSIM {best['ssim']:.4f}"
    scores += "" if name in ("psnr", "ssim") else f", {name} {best[name]:.4f}"
    lines = [f"Best validation: {scores}, at step {best['step']}, in {output / 'best.safetensors'}"]
    baselines = {
        "unchanged inputs": best.get("input_psnr"),
        "starting weights": (result["before"] or {}).get("psnr"),
    }
    for what, baseline in baselines.items():
        if baseline is not None:
            verdict = "better" if psnr > baseline else "WORSE"
            lines.append(f"That is {abs(psnr - baseline):.2f} dB {verdict} than the {what}.")
    return "\n".join(lines)


def report_ending(outcome: dict[str, Any]) -> None:
    if outcome["skipped"]:
        say(f"note: {outcome['skipped']} steps were skipped for a non-finite loss or gradient")
    if not outcome["finished"]:
        say(f"Stopped and saved after step {outcome['steps']}. Repeat the command with --resume.")
        raise Exit(1)
