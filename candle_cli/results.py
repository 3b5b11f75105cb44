"""The one way to open results, for every command that scores, shows, blends or submits them.

    results = ResultSet.open(folder_or_zip)
    gts = results.ground_truth(gt_folder)

What `infer` and `ensemble` recorded travels with the images, so a `ResultSet` knows their inputs,
weights and training images even after all of those have moved. It refuses, by the rule of `doubts`,
results that are not what they seem. Results from other tools have no record, and fewer checks.
"""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath

from candle_cli.data.guess.names import role_of
from candle_cli.data.matching import (
    check_distinct,
    check_no_nested_run,
    check_one_version,
    match_ground_truth,
    match_versions,
    select_role,
    two_runs,
)
from candle_cli.doubts import refuse
from candle_cli.errors import counted, name_some
from candle_cli.imaging.files import ImageFile, is_zip, list_images
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import SHORT_DIGITS, sampled_hash_of_stream, text_hash
from candle_cli.storage.migrations import trained_on_of_old_results
from candle_cli.storage.records import (
    ImageRecord,
    Lineage,
    RunRecord,
    changed_files,
    require_finished,
    verify_folder,
)
from candle_cli.storage.zip_record import ZipRecord


@dataclass(frozen=True)
class ResultSet:
    location: Path
    images: list[ImageFile]
    lineage: Lineage = field(default_factory=Lineage)
    """What the results inherit from their models: training images, declarations, allowed checks."""
    records: dict[Path, ImageRecord] = field(default_factory=dict)
    """How each image was made, by its path. An image that candle did not make has no entry."""
    runs: dict[Path, RunRecord] = field(default_factory=dict)
    """The record of each run that made some of the images, by its folder."""
    has_record: bool = False
    """Whether any command of candle wrote the images."""

    @classmethod
    def open(
        cls,
        location: Path,
        progress: Progress = SILENT,
        *,
        role: str = "result",
        partial: bool = False,
    ) -> "ResultSet":
        """Open a folder, a zip or one file. If it mixes roles, take the images that have `role`.

        With `partial`, images may be missing. Use it if they will be matched with their inputs.
        """
        if location.is_dir():
            require_finished(location)
        images = select_role(role, list_images(location), progress)
        check_distinct(images)
        results = cls.of(location, images, partial=partial)
        first: dict[tuple[str, str], tuple[Path, Path]] = {}
        for path, record in results.records.items():
            folder = next((each for each in path.parents if each in results.runs), location)
            other_folder, other = first.setdefault((path.stem, record.source), (folder, path))
            if other_folder != folder:
                raise two_runs(other, path)
        return results

    @classmethod
    def of(cls, location: Path, images: list[ImageFile], *, partial: bool = False) -> "ResultSet":
        """Verify images that have already been listed in `location`."""
        if is_zip(location):
            return cls._of_zip(location, images)
        status = verify_folder(location, [image.path for image in images])
        found = ((at, RunRecord.of_folder(record, at)) for at, record in status.records.items())
        runs = {folder: run for folder, run in found if run}
        if not runs:
            return cls(location, images, has_record=bool(status.records))

        again = f"Make {location} again"
        for kind, paths in (("changed", status.changed), ("added", status.added)):
            if paths:
                refuse("changed-files", f"{kind} after candle ran: {name_some(paths)}. {again}")
        if (lacking := [*status.failed, *status.removed]) and not partial:
            refuse("incomplete", f"failed or removed: {name_some(lacking)}. {again}")
        changed = set(status.changed)
        records = {
            path: run.images[name]
            for folder, run in runs.items()
            for path, name in status.names[folder].items()
            if name in run.images and path not in changed
        }
        if fallbacks := [path for path, record in records.items() if record.is_fallback]:
            refuse(
                "low-memory",
                f"memory ran out, so {name_some(fallbacks, 3)} came from smaller tiles than the "
                f"settings say. {again} with more free memory, or with --mode tiled and a --tile "
                "that fits",
            )
        old = (run.model_dump() for run in runs.values() if run.format_version < 3)
        trained_on = tuple(each for run in old for each in trained_on_of_old_results(run))
        parts = [*runs.values(), Lineage(extra_data=False, trained_on=trained_on)]
        parts += [Lineage()] if len(records) < len(images) else []
        return cls(location, images, Lineage.of(parts), records, runs, has_record=True)

    @classmethod
    def _of_zip(cls, location: Path, images: list[ImageFile]) -> "ResultSet":
        with zipfile.ZipFile(location) as archive:
            stored = ZipRecord.read_in(archive)
        if stored is None:
            return cls(location, images)
        records = {location / name: record for name, record in stored.images.items()}
        return cls(location, images, Lineage.of([stored]), records, has_record=bool(records))

    @property
    def run(self) -> RunRecord | None:
        """The record of the one run that made all of the images, if there is such a run."""
        is_one = len(self.runs) == 1 and len(self.records) == len(self.images)
        return next(iter(self.runs.values())) if is_one else None

    def record_of(self, image: ImageFile) -> ImageRecord:
        return self.records.get(image.path) or ImageRecord()

    def find_weights(self) -> str | None:
        """The checkpoint that made the results, if that file is still there and unchanged."""
        if not ((run := self.run) and run.weights_path):
            return None
        is_gone = changed_files({Path(run.weights_path): run.weights_sha256})
        return None if is_gone else run.weights_path

    def uses_of_test_inputs(self) -> list[str]:
        """A sentence for each way in which training used these results' inputs."""
        trained = {*self.lineage.trained_inputs, *self.lineage.trained_on}
        count = sum(not trained.isdisjoint(record.origins) for record in self.records.values())
        retrieved = (
            "Finetuned on training pairs that were retrieved with the unlabelled test inputs."
        )
        uses = [retrieved] if self.lineage.used_test_inputs else []
        return uses + ([f"Trained on {count} of the test inputs."] if count else [])

    def for_inputs(
        self, inputs: Sequence[ImageFile], progress: Progress = SILENT, *, partial: bool = False
    ) -> list[ImageFile]:
        """The result of each input. With `partial`, there may be other results too."""
        found = match_versions(
            inputs, self.images, self.location, partial=partial, progress=progress
        )
        self.check_inputs(found, inputs)
        return found

    def check_inputs(self, results: Sequence[ImageFile], inputs: Sequence[ImageFile]) -> None:
        """Refuse results that were made from other files. Splits often have the same names."""
        pairs = zip(results, inputs, strict=True)
        self._refuse_other_inputs(
            [image.path for result, image in pairs if not self._may_come_from(result, image)]
        )

    def ground_truth(
        self,
        folder: Path,
        progress: Progress = SILENT,
        *,
        partial: bool = False,
        has_inputs: bool = False,
    ) -> list[ImageFile]:
        """The ground truth of each image. With `partial`, some of `folder` may be left over.

        `has_inputs` says that the caller matches the images with their inputs, so that nothing
        needs to be guessed from their names.
        """
        require_finished(folder)
        gts = match_ground_truth(self.images, folder, partial=partial, progress=progress)
        if changed := verify_folder(folder, {gt.path for gt in gts if gt.path.is_file()}).changed:
            refuse(
                "changed-files",
                f"changed after candle ran: {name_some(changed)}. Make {folder} again",
            )
        if has_inputs:
            return gts
        if not self.has_record:
            check_one_version(self.images, gts)
        if not self.run:
            check_no_nested_run(self.images, gts)
        self.check_inputs_beside(folder, gts)
        return gts

    def _may_come_from(self, result: ImageFile, image: ImageFile) -> bool:
        record = self.record_of(result)
        if not record.input:
            return True
        if text_hash(data := image.data()) == record.source:
            return True
        origin = sampled_hash_of_stream(io.BytesIO(data))[:SHORT_DIGITS]
        return len(record.origins) > 1 and origin in record.origins

    def check_inputs_beside(self, folder: Path, gts: Sequence[ImageFile]) -> None:
        """Refuse the results if the ground truth lies beside other inputs of the same names."""
        if not (self.records and folder.is_dir()):
            return
        home = folder.absolute()
        places = [place for place in home.parent.iterdir() if place.is_dir()]
        is_input_folder = cache(lambda place: place == home or role_of(place / "_") == "input")
        others = []
        for result, gt in zip(self.images, gts, strict=True):
            name = PurePath(result.name.parent, PurePath(self.record_of(result).input).name)
            files = {
                place: ImageFile(name, place / name, (place / name).read_bytes)
                for place in places
                if place / name != home / gt.name and (place / name).is_file()
            }
            inputs = [file.path for place, file in files.items() if is_input_folder(place)]
            ordered = sorted(files, key=is_input_folder, reverse=True)
            if inputs and not any(self._may_come_from(result, files[at]) for at in ordered):
                others.append(inputs[0])
        self._refuse_other_inputs(others)

    def _refuse_other_inputs(self, others: Sequence[Path]) -> None:
        if others:
            refuse(
                "other-inputs",
                f"{counted(len(others), 'result')} in {self.location} came from other files than "
                f"{name_some(others, 3)}. Run candle infer on those inputs",
            )
