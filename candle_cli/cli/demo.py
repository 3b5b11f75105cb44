import shlex
import sys
from contextlib import chdir, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say

PHOTOS = {
    "train": ("rocket", "immunohistochemistry"),
    "val": ("motorcycle", "chelsea"),
    "test": ("astronaut", "coffee"),
}
STEPS = (
    "synth photos/train -o data/train --count 8",
    "synth photos/val -o data/val --count 4 --seed 1",
    "synth photos/test -o data/test --count 6 --seed 2",
    "prepare data -o prepared --size 384x288",
    "finetune prepared --targets data/test/input -o run --clip none"
    " --steps 4 --set stages.0.rate=2e-5 --resume",
    "ensemble run/last.safetensors densesr-small"
    " --inputs data/val/input --fit data/val/gt -o val-blend",
    "infer data/test/input -o candle --weights run/last.safetensors",
    "infer data/test/input -o densesr --weights densesr-small",
    "ensemble candle densesr --blend val-blend/blend.json -o blend",
    "package-submission blend -o submission.zip --inputs data/test/input"
    " --description 'The candle demo.'",
    "check-submission submission.zip --inputs data/test/input",
    "score submission.zip data/test/gt --inputs data/test/input --against densesr"
    " --csv scores.csv --report report.html",
)
_MARK = ".candle-demo"


def demo(
    context: Context,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")] = Path(
        "demo"
    ),
    metric_weights: options.MetricWeights = None,
    as_json: options.Json = False,
) -> None:
    """Make a whole small entry from sample photos, and show each command."""
    _lay_out(output)
    weights = ["--metric-weights", str(metric_weights.resolve())] if metric_weights else []
    with chdir(output), redirect_stdout(sys.stderr) if as_json else nullcontext():
        for step in STEPS:
            say(f"\n$ candle {step}")
            arguments = shlex.split(step) + (weights if step.startswith("score") else [])
            if code := context.find_root().command.main(arguments, "candle", standalone_mode=False):
                raise Exit(code)
            sys.stdout.flush()
    results = {"report": str(output / "report.html"), "zip": str(output / "submission.zip")}
    if as_json:
        print_json(results)
    else:
        print(f"\nOpen {results['report']} to see the pictures. The entry is {results['zip']}.")


def _lay_out(output: Path) -> None:
    from skimage import data

    from candle_cli.errors import CandleError
    from candle_cli.imaging.images import write_image
    from candle_cli.runtime.files import is_hidden, make_output_folder

    make_output_folder(output)
    if not (output / _MARK).exists() and not all(is_hidden(path.name) for path in output.iterdir()):
        raise CandleError(
            f"{output} is not empty, and the demo writes many files; choose a new folder"
        )
    (output / _MARK).touch()
    for split, names in PHOTOS.items():
        for name in names:
            path = output / "photos" / split / f"{name}.png"
            if not path.exists():
                write_image(
                    path,
                    data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)(),
                )
