"""`candle release`: turn a folder of results into a folder that can reproduce them."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from candle_cli.checkpoints.assets import Assets
from candle_cli.errors import CandleError
from candle_cli.release.contents import Contents, copy_weights, pinned_requirements
from candle_cli.release.factsheet import FACT_SHEET, GAP, fact_sheet_text
from candle_cli.release.script import (
    SCRIPT,
    Reproduction,
    check_release,
    choose_check_image,
    find_shell,
    script_text,
)
from candle_cli.release.settings import ReleaseOptions
from candle_cli.release.steps import StepReader, infer_steps
from candle_cli.results import ResultSet
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import check_apart, write_text
from candle_cli.storage.output_folder import lock_folder

REQUIREMENTS = "requirements.txt"


@dataclass(frozen=True)
class ReleaseResult:
    weights: list[str]
    downloads: list[str]
    """The pretrained models that the script downloads."""
    bytes: int
    check: Reproduction
    gaps: int
    """The number of TODOs in the fact sheet."""
    allowed: Sequence[str]


def write_release(
    results: Path,
    output: Path,
    options: ReleaseOptions,
    assets: Assets,
    device: str,
    progress: Progress,
) -> ReleaseResult:
    find_shell()
    found = ResultSet.open(results, progress)
    if not found.run:
        raise CandleError(
            f"{results} has no record of one run that made all of its images, so no script could "
            "reproduce them; name a folder that candle infer or candle ensemble wrote"
        )
    if results not in found.runs:
        raise CandleError(f"name the run's own folder, {next(iter(found.runs))}")
    last = StepReader(options.weights, assets, progress).read(found.run)
    image, given_input = choose_check_image(found, options.inputs)
    code = [*assets.code, *(each for step in infer_steps(last) for each in step.record.code)]
    contents = Contents.of(last, options.include, code, offline=options.offline)
    texts = contents.texts | {
        SCRIPT: script_text(last, contents.paths),
        REQUIREMENTS: pinned_requirements(contents.libraries, progress),
    }
    sources = [results, *filter(None, [options.inputs]), *options.include]
    check_apart(output, sources)

    # The sources are not passed as inputs, so that the record holds none of the user's paths.
    planned = [*contents.copies, *texts, FACT_SHEET]
    with (
        lock_folder(output, "release", overwrite=options.overwrite, progress=progress) as folder,
        folder.workspace(planned, protected=[*sources, *contents.copies.values()]) as draft,
    ):
        for name in planned:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
        copies = contents.copies.items()
        for name, source in progress.track("copying", copies, len(copies)):
            (copy_weights if name.startswith("weights/") else shutil.copyfile)(source, draft / name)
        for name, text in texts.items():
            write_text(draft / name, text)
        (draft / SCRIPT).chmod(0o755)

        progress.line(f"running {output / SCRIPT} on {image.name}")
        checked = check_release(draft, last, image, given_input, device)
        sheet = fact_sheet_text(draft, found, last, contents, checked)
        write_text(draft / FACT_SHEET, sheet)
    return ReleaseResult(
        weights=sorted({str(contents.paths[step.name]["weights"]) for step in infer_steps(last)}),
        downloads=contents.downloads,
        bytes=sum((output / name).stat().st_size for name in planned),
        check=checked,
        gaps=sheet.count(GAP),
        allowed=found.lineage.with_overridden().allowed,
    )
