"""The user's code in a run: its model's parts, losses and so on, and the files that they read."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from candle_cli.checkpoints.checkpoint import Checkpoint, ForeignCheckpointError
from candle_cli.encoders.hub import hub_origin
from candle_cli.runtime.code_roots import merged_files
from candle_cli.runtime.user_code import open_source, references_in, split_reference
from candle_cli.storage.files import cache_folder
from candle_cli.storage.hashing import content_hash, file_stamp
from candle_cli.storage.records import TrainingRecord
from candle_cli.training.recipe import Recipe

_WEIGHTS_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


class UsersCode:
    def __init__(self, recipe: Recipe) -> None:
        parts = {key: part.code_files() for key, part in recipe.model.own_parts.items()}
        for reference in references_in(recipe.document() | {"model": None}):
            source, name = split_reference(reference)
            parts[name if name not in parts else f"{name}-{len(parts)}"] = open_source(
                source
            ).files()
        self._parts = list(parts.values())
        self._members = {member.sha256 for member in recipe.model.members if member}
        self.texts = merged_files({key: part.texts for key, part in parts.items()})
        """The text of every file that is imported, by its name in the run's copy."""

    def data_hashes(self) -> dict[str, str]:
        """The hash of each other file that the code has read so far, and will need again."""
        hashes = {name: content_hash(path) for name, path in _by_name(self._data_files()).items()}
        return {name: digest for name, digest in hashes.items() if digest not in self._members}

    def teachers(self) -> dict[str, TrainingRecord]:
        """The record of each file of weights that the code has read so far, by the file's name."""
        files = [path for path in self._data_files() if path.suffix.lower() in _WEIGHTS_SUFFIXES]
        files += (path for part in self._parts for path in part.checkpoints)
        return {name: _record_of(path, file_stamp(path)) for name, path in _by_name(files).items()}

    def _data_files(self) -> list[Path]:
        """Downloads are left out. They are encoders, such as that of a perceptual loss."""
        files = (path for part in self._parts for path in part.data_files)
        downloads = cache_folder()
        return [f for f in files if ".cache" not in f.parts and not f.is_relative_to(downloads)]


def _by_name(files: Sequence[Path]) -> dict[str, Path]:
    """Files of one name, such as the best weights of two runs, are told apart by their folders."""
    named: dict[str, Path] = {}
    for path in dict.fromkeys(files):
        is_shared = any(other.name == path.name and other != path for other in files)
        name = hub_origin(path) or (f"{path.parent.name}/{path.name}" if is_shared else path.name)
        named[f"{name} ({len(named) + 1})" if name in named else name] = path
    return named


@cache
def _record_of(path: Path, stamp: str) -> TrainingRecord:
    try:
        return Checkpoint.read(path).training
    except ForeignCheckpointError:
        return TrainingRecord()  # Nothing is known of its data, so packaging will ask.
