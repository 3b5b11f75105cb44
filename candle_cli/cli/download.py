from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say, say_loading, showing_progress
from candle_cli.doubts import allowing


def download(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[RECIPE|CHECKPOINT]...", help="By default, candle-small."),
    ] = None,
    overrides: options.Overrides = None,
    code: options.Code = None,
    metric_weights: options.MetricWeights = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Download the pretrained weights that models need, to work offline."""
    say_loading("the list of downloads")
    from candle_cli.download import download_for

    with allowing(allow), showing_progress() as progress:
        result = download_for(models or (), overrides or (), code or (), metric_weights, progress)
    if as_json:
        print_json(asdict(result))
    else:
        for name, path in result.ready.items():
            print(f"{name}: {path}")
    for reason in result.failed.values():
        say(f"error: {reason}")
    if result.failed:
        say(f"Still missing: {', '.join(result.failed)}")
        raise Exit(1)
    say("All of them are on this disk, so these models need no network.")
