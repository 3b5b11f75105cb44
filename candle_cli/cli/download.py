from typing import Annotated

from typer import Argument

from candle_cli.checkpoints.assets import DEFAULT_MODEL
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.console import say_loading
from candle_cli.runtime.progress import Progress


@command
def download(
    progress: Progress,
    models: Annotated[
        list[str] | None,
        Argument(metavar="[RECIPE|CHECKPOINT]...", help="By default, candle-small."),
    ] = None,
    overrides: options.Overrides = None,
    code: options.Code = None,
    metric_weights: options.MetricWeights = None,
) -> Output:
    """Download the pretrained weights that models need, to work offline."""
    say_loading("the list of downloads")
    from candle_cli.download import download_for

    names = models or [DEFAULT_MODEL]
    ready, failed = download_for(names, overrides or (), code or (), metric_weights, progress)
    errors = [*failed.values(), f"still missing: {', '.join(failed)}"] if failed else []
    if not failed:
        progress.line("All of them are on this disk, so these models need no network.")
    lines = (f"{name}: {path}" for name, path in ready.items())
    return Output({"ready": ready, "failed": failed}, lines, errors)
