"""Opening a folder or zip of results, with the checks that its records allow."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path, PurePath

from candle_cli.data.results import check_distinct, select_role
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.files import ImageFile, open_images
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.records import (
    FolderStatus,
    RunRecord,
    changed_files,
    require_finished,
    verify_folder,
)


@dataclass(frozen=True)
class ResultFolder:
    location: Path
    images: list[ImageFile]
    has_record: bool
    """Whether candle wrote the folder."""
    is_one_run: bool
    """Whether one record lists all of the images."""
    runs: list[RunRecord]
    """The records of the `infer` and `ensemble` runs that made the images."""
    input_hashes: dict[Path, str]
    """For each result that `infer` or `ensemble` made, the SHA-256 of its input."""

    def find_weights(self) -> str | None:
        """The checkpoint that made the results, if that file is still there and unchanged."""
        if not (self.is_one_run and self.runs and (path := self.runs[0].weights_path)):
            return None
        return None if changed_files({Path(path): self.runs[0].weights_sha256}) else path

    def check_inputs(
        self, results: Sequence[ImageFile], inputs: Sequence[ImageFile], progress: Progress
    ) -> None:
        """Warn of results made from other files. Validation and test images often share names."""
        hashes = {
            image.path: self.input_hashes.get(result.path)
            for result, image in zip(results, inputs, strict=True)
            if image.path.is_file()
        }
        if others := changed_files(hashes):
            progress.notice(
                f"the results in {self.location} were made from other files than "
                f"{name_some(others, 3)}"
            )


def open_results(
    location: Path, open_zips: ExitStack, progress: Progress = SILENT, role: str = "result"
) -> ResultFolder:
    """List the images that have this role. A zip stays open until `open_zips` is closed.

    An unfinished folder, or one with two results for an input, is an error. Files that were changed
    after candle wrote them get a notice.
    """
    if location.is_dir():
        require_finished(location)
    found = open_zips.enter_context(open_images(location))
    files = [image.path for image in found if image.path.is_file()]  # A zip has no record.
    status = verify_folder(location, files, progress) if files else FolderStatus()
    images = select_role(role, found, progress)
    check_distinct(images)
    listed = sum(len(names) for names in status.names.values()) - len(status.added)
    is_one_run = len(status.records) == 1 and listed == len(found)
    runs = {
        folder: run
        for folder, record in status.records.items()
        if (run := RunRecord.of_folder(record, folder))
    }
    has_record, hashes = bool(status.records), _input_hashes(status, runs)
    return ResultFolder(location, images, has_record, is_one_run, list(runs.values()), hashes)


def _input_hashes(status: FolderStatus, runs: dict[Path, RunRecord]) -> dict[Path, str]:
    """The hash of each result's input. Two runs that restored the same input are an error."""
    hashes: dict[Path, str] = {}
    first_made: dict[tuple[str, str], tuple[Path, Path]] = {}
    for folder, run in runs.items():
        for file, name in status.names[folder].items():
            if name in run.images:
                image = run.images[name]
                other_folder, other = first_made.setdefault(
                    (file.stem, image.source), (folder, file)
                )
                if other_folder != folder:
                    raise _two_runs(other, file)
                hashes |= {file: image.input_sha256} if image.input_sha256 else {}
    return hashes


def check_no_nested_run(images: Sequence[ImageFile], gts: Sequence[ImageFile]) -> None:
    """Refuse `0.png` and `tta/0.png` with one ground truth, whichever program wrote them."""
    by_name = {
        (image.name.with_suffix(""), gt): image for image, gt in zip(images, gts, strict=True)
    }
    for (name, gt), image in by_name.items():
        # Try the path without each stretch of its folders: `tta/hall/0` may repeat `hall/0`.
        for start, end in combinations(range(len(name.parts)), 2):
            if other := by_name.get((PurePath(*name.parts[:start], *name.parts[end:]), gt)):
                raise _two_runs(other.path, image.path)


def _two_runs(first: Path, second: Path) -> CandleError:
    return CandleError(
        f"{first} and {second} are results of two runs for the same image; give each run a folder "
        "of its own, and keep neither inside the other"
    )
