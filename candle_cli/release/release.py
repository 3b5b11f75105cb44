"""`candle release`: from a folder of results to a folder that remakes them."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.io import find_images
from candle_cli.release.contents import Contents, pinned_requirements
from candle_cli.release.factsheet import FACT_SHEET, GAP, write_fact_sheet
from candle_cli.release.script import SCRIPT, Checked, check_release, choose_sample, write_script
from candle_cli.release.steps import Relocations, StepReader, inferences
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import atomic_write, make_output_folder, write_text
from candle_cli.storage.output_folder import lock_folder
from candle_cli.storage.records import RunRecord, read_results

REQUIREMENTS = "requirements.txt"


@dataclass(frozen=True)
class ReleaseOptions:
    inputs: Path | None = None
    relocations: Relocations = field(default_factory=Relocations)
    includes: Sequence[Path] = ()
    offline: bool = False
    """Also carry the encoders and depth models that would be downloaded."""
    device: str | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class Released:
    weights: list[str]
    downloads: list[str]
    """The pretrained models that the script fetches."""
    bytes: int
    check: Checked
    gaps: int
    """How many are left in the fact sheet."""


def release(
    results: Path, output: Path, options: ReleaseOptions, progress: Progress = SILENT
) -> Released:
    record = _vouching_record(results, progress)
    last = StepReader(options.relocations, progress).read(record)
    sample = choose_sample(results, record, options.inputs)
    contents = Contents.of(last, options.includes, offline=options.offline)
    texts = contents.texts | {
        SCRIPT: write_script(last, contents.paths),
        REQUIREMENTS: pinned_requirements(contents.libraries, progress),
    }
    sources = [results, *filter(None, [options.inputs]), *options.includes]
    make_output_folder(output, apart_from=sources)

    # The sources are not given as inputs, since the folder's record would then hold their paths.
    with lock_folder(output, "release", overwrite=options.overwrite, progress=progress) as folder:
        planned = [*contents.copies, *texts, FACT_SHEET]
        folder.begin({}, planned, protected=[*sources, *contents.copies.values()])
        copies = contents.copies.items()
        for name, source in progress.track("copying", copies, len(copies)):
            with folder.writing(name) as path, atomic_write(path) as partial:
                shutil.copyfile(source, partial)
        for name, text in texts.items():
            with folder.writing(name) as path:
                write_text(path, text)
        (output / SCRIPT).chmod(0o755)

        progress.notice(f"running {output / SCRIPT} on {sample.name}")
        checked = check_release(output, last, sample, options.device)
        sheet = write_fact_sheet(last, contents, checked)
        with folder.writing(FACT_SHEET) as path:
            write_text(path, sheet)
        folder.finish()
    return Released(
        weights=sorted({str(contents.paths[step.name]["weights"]) for step in inferences(last)}),
        downloads=contents.downloads,
        bytes=sum((output / name).stat().st_size for name in planned),
        check=checked,
        gaps=sheet.count(GAP),
    )


def _vouching_record(results: Path, progress: Progress) -> RunRecord:
    """The record of the one run that made every image in the folder."""
    found = read_results(results, find_images(results), SILENT)
    if not found.runs:
        raise CandleError(
            f"{results} has no record of how it was made; name a folder that candle infer or "
            "candle ensemble wrote"
        )
    if found.record is None or found.status.differences:
        why = "; ".join(found.status.differences) or "it holds the results of several runs"
        raise CandleError(f"no script could remake {results} ({why}); make it again")
    if RunRecord.read_in(results) is None:
        raise CandleError(f"name the run's own folder, {name_some(found.status.records)}")
    if found.status.failed:
        progress.notice(f"the run failed to make {name_some(found.status.failed)}")
    if odd := [
        name for name, image in found.record.images.items() if "restarted" in str(image.notes)
    ]:
        progress.notice(f"{name_some(odd, 3)} took a second attempt, and may come out otherwise")
    return found.record
