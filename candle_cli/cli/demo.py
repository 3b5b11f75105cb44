import csv
import shlex
import sys
from contextlib import chdir, nullcontext, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Context, Exit, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say

_FINETUNING = (
    "--targets data/test/input --clip none --steps 24 --overwrite"
    " --set stages.0.batch=4 --set log_every=1"
)
STEPS = (
    "synth photos/train -o data/train --count 24",
    "synth photos/val -o data/val --count 6 --seed 1",
    "synth photos/test -o data/test --count 6 --seed 2",
    "prepare data -o prepared --size 128x96",
    f"finetune prepared -o run {_FINETUNING} --set stages.0.rate=3e-4 --set validate_every=3",
    f"finetune prepared -o run-densesr --weights densesr-small {_FINETUNING}"
    " --set stages.0.rate=1e-3 --set validate_every=24",
    "ensemble run/last.safetensors run-densesr/last.safetensors"
    " --inputs data/val/input --fit data/val/gt -o val-blend",
    "infer data/test/input -o results-candle --weights run/last.safetensors",
    "infer data/test/input -o results-densesr --weights run-densesr/last.safetensors",
    "ensemble results-candle results-densesr --blend val-blend/blend.json -o blend",
    "package-submission blend -o submission.zip --inputs data/test/input"
    " --description 'The candle demo.'",
    "check-submission submission.zip --inputs data/test/input",
    "score submission.zip data/test/gt --inputs data/test/input"
    " --against results-candle --against results-densesr --csv scores.csv --report report.html",
)


def demo(
    context: Context,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")] = Path(
        "demo"
    ),
    metric_weights: options.MetricWeights = None,
    as_json: options.Json = False,
) -> None:
    """Make a small challenge entry under synthetic light, and show each command."""
    from candle_cli.synthetic.folders import demo_folder

    weights = ["--metric-weights", str(metric_weights.resolve())] if metric_weights else []
    shown = redirect_stdout(sys.stderr) if as_json else nullcontext()
    with demo_folder(output), chdir(output), shown:
        for step in STEPS:
            say(f"\n$ candle {step}")
            arguments = shlex.split(step) + (weights if step.startswith("score") else [])
            if code := context.find_root().command.main(arguments, "candle", standalone_mode=False):
                raise Exit(code)
            sys.stdout.flush()
        print(f"\n{blend_verdict(Path('scores.csv'))}")
    results = {"report": str(output / "report.html"), "zip": str(output / "submission.zip")}
    if as_json:
        print_json(results)
    else:
        print(f"\nOpen {results['report']} to see the images. The submission is {results['zip']}.")


def blend_verdict(scores: Path) -> str:
    """Say whether the blend has a higher mean PSNR than both of its members."""
    with scores.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    runs = [column for column in rows[0] if column.endswith("psnr") and column != "inputs_psnr"]
    blend, *members = (fmean(float(row[column]) for row in rows) for column in runs)
    lead = blend - max(members)
    if lead >= 0.005:
        return f"The blend's mean PSNR is {lead:.2f} dB above that of its better member."
    return f"The blend does not beat its better member: the difference is {lead:+.2f} dB."
