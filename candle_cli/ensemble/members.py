"""An ensemble's members: folders of predictions, or models that are run to make such folders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from candle_cli.checkpoints.bundled import bundled_models, find_weights
from candle_cli.data.checking import describe
from candle_cli.data.matching import check_distinct, match_alike, only
from candle_cli.data.pictures import Picture, folder_pictures
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.inference.settings import InferenceSettings
from candle_cli.runtime.files import file_hash
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.records import RunRecord


@dataclass(frozen=True)
class ModelOptions:
    """How the members that are models are run."""

    inputs: Path | None = None
    settings: InferenceSettings = field(default_factory=InferenceSettings)
    device: str = "auto"
    maps: Path | None = None


@dataclass(frozen=True)
class Member:
    name: str
    pictures: list[Picture]
    """For a model that has not run yet, its inputs."""
    location: Path
    weights: Path | None = None
    record: RunRecord | None = None

    @classmethod
    def open(cls, name: str, inputs: Path | None) -> "Member":
        if Path(name).is_dir():
            return cls.of_folder(name, Path(name))
        if name not in bundled_models() and not Path(name).is_file():
            raise CandleError(
                f"the member {name} is no folder or file, nor one of {', '.join(bundled_models())}"
            )
        if inputs is None:
            raise CandleError(
                f"the member {name} is a model; name the images to run it on with --inputs"
            )
        pictures = only("input", folder_pictures(inputs))
        check_distinct(pictures)
        return cls(name, pictures, inputs, find_weights(name))

    @classmethod
    def of_folder(cls, name: str, folder: Path) -> "Member":
        pictures = folder_pictures(folder)
        check_distinct(pictures)
        return cls(name, pictures, folder, record=RunRecord.beside(folder))

    @property
    def weights_sha256(self) -> str | None:
        if self.weights:
            return file_hash(self.weights)
        return self.record.weights_sha256 if self.record else None


def line_up(members: Sequence[Member]) -> list[tuple[Picture, ...]]:
    """For each image, every member's picture of it. Their names and sizes must agree."""
    first, *others = members
    columns = [
        first.pictures,
        *(match_alike(first.pictures, other.pictures, other.location) for other in others),
    ]
    groups = list(zip(*columns, strict=True))
    check_sizes(groups)
    return groups


def check_sizes(groups: Sequence[Sequence[Picture]]) -> None:
    odd = []
    for first, *others in groups:
        due = first.header().size
        sizes = ((other, other.header().size) for other in others)
        odd += [
            f"{other.path} is {describe(size)} but {first.path} is {describe(due)}"
            for other, size in sizes
            if size != due
        ]
    if odd:
        raise CandleError(f"the sizes differ in {counted(len(odd), 'image')}: {name_some(odd, 3)}")


def run_models(
    members: Sequence[Member], scratch: Path, options: ModelOptions, progress: Progress
) -> list[Member]:
    """Run the models in turn, so that one is in memory at a time. Each becomes a folder."""
    if not any(member.weights for member in members):
        return list(members)
    # Imported here: blending folders must not wait for torch.
    from candle_cli.inference.folder import FolderOptions, run_jobs
    from candle_cli.inference.jobs import Job
    from candle_cli.inference.loading import Weights

    # 16 bits keep an output to 1/257 of an 8-bit step, so that only the blend is rounded.
    folder_options = FolderOptions(
        options.settings, options.device, bit_depth=16, maps=options.maps
    )
    for member in members:
        if member.weights:
            Weights.open(member.weights)  # A bad second file should not wait for the first's run.
    results = []
    for number, member in enumerate(members):
        if member.weights is None:
            results.append(member)
            continue
        folder = scratch / str(number)
        jobs = [
            Job(picture.path, picture.name.with_suffix(".png").as_posix())
            for picture in member.pictures
        ]
        result = run_jobs(jobs, folder, Weights.open(member.weights), folder_options, progress)
        if result.failed:
            raise CandleError(name_some(result.failed.values(), 3))
        pictures = [
            Picture(Path(job.name), folder / job.name, (folder / job.name).read_bytes)
            for job in jobs
        ]
        results.append(Member(member.name, pictures, folder, record=result.record))
    return results
