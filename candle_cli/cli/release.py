from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.doubts import describe
from candle_cli.errors import counted
from candle_cli.release.settings import ReleaseOptions
from candle_cli.runtime.progress import Progress


@command
def release(
    progress: Progress,
    results: Annotated[Path, Argument(help="A folder that infer or ensemble wrote.")],
    output: options.OutputFolder,
    chosen: ReleaseOptions,
    assets: Assets,
    device: options.Device = "auto",
) -> Output:
    """Write what a finalist hands in, and check that it reproduces the results."""
    from candle_cli.release.release import write_release

    result = write_release(results, output, chosen, assets, device, progress)
    wrote = f"Wrote {output} ({result.bytes / 1e6:.0f} MB). Its script {result.check.summary()}."
    lines = [wrote, *describe(result.allowed)]
    if downloads := " and ".join(result.downloads):
        lines.append(f"It downloads {downloads}; to include them, add --offline.")
    sheet = output / "factsheet.md"
    lines.append(f"Fill in the {counted(result.gaps, 'gap')} marked TODO in {sheet}.")
    return Output({"output": str(output), **asdict(result)}, lines)
