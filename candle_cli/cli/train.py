from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.console import say_loading
from candle_cli.runtime.progress import Progress
from candle_cli.training.options import RunOptions


@command
def train(
    progress: Progress,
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
    fresh: Annotated[
        list[str] | None,
        Option(metavar="PREFIX", help="With --init: start these parameters anew. May be repeated."),
    ] = None,
    *,
    run: RunOptions,
    assets: Assets,
) -> Output | None:
    """Train a model. Ctrl-C saves and stops."""
    if not (recipe or init or run.resume):
        raise BadParameter("name one, or a model to continue with --init", param_hint="--recipe")
    say_loading("the data and the model")
    from candle_cli.training.setup import run_training
    from candle_cli.training.summary import header_lines

    result = run_training(
        data,
        output,
        recipe,
        overrides=overrides or (),
        init=init,
        fresh=fresh or (),
        assets=assets,
        options=run,
        progress=progress,
    )
    if result is None:
        return None
    if run.dry_run:
        return Output(result, header_lines(result))
    report_ending(result, progress)
    if not result["finished"]:
        return Output(result, [], has_failed=True)
    anew = " and ".join(result["fresh"])
    start = f"starting weights with an untrained {anew}" if anew else "starting weights"
    best = _best_validation(result, output, start)
    return Output(result, [f"Trained {result['steps']} steps. {best}"])


def _best_validation(result: dict[str, Any], output: Path, start: str) -> str:
    if not (best := result["best"]):
        return f"Nothing was held out, so nothing was scored; see {output / 'last.safetensors'}"
    name, psnr = result["best_metric"], best["psnr"]
    scores = f"{psnr:.2f} dB, SSIM {best['ssim']:.4f}"
    scores += "" if name in ("psnr", "ssim") else f", {name} {best[name]:.4f}"
    lines = [f"Best validation: {scores}, at step {best['step']}, in {output / 'best.safetensors'}"]
    baselines = {
        "unchanged inputs": best.get("input_psnr"),
        start: (result["before"] or {}).get("psnr"),
    }
    if best["step"] == 0:
        lines.append(f"These are the {start}: training did not improve on them.")
        del baselines[start]
    for what, baseline in baselines.items():
        if baseline is not None:
            verdict = "better" if psnr > baseline else "WORSE"
            lines.append(f"That is {abs(psnr - baseline):.2f} dB {verdict} than the {what}.")
    return "\n".join(lines)


def report_ending(outcome: dict[str, Any], progress: Progress) -> None:
    if skipped := outcome["skipped"]:
        progress.notice(f"{skipped} steps were skipped for a non-finite loss or gradient")
    if not outcome["finished"]:
        progress.line(
            f"Stopped and saved after step {outcome['steps']}. Repeat the command with --resume."
        )
