"""The user's code in a run: its network, losses and metrics, and the files that they read."""

from functools import cache
from pathlib import Path

from candle_cli.checkpoints.checkpoint import Checkpoint, ForeignCheckpointError
from candle_cli.runtime.user_code import open_source, references_in, split_reference
from candle_cli.storage.files import cache_folder
from candle_cli.storage.hashing import content_hash, file_stamp
from candle_cli.storage.records import TrainingRecord
from candle_cli.training.recipe import Recipe

_WEIGHTS_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


class UsersCode:
    def __init__(self, recipe: Recipe) -> None:
        network = recipe.model.own_network
        self._parts = [network.code_files()] if network else []
        self.texts = dict(self._parts[0].texts) if self._parts else {}
        """The text of every file that is imported, by its name in the run's copy."""
        for reference in references_in(recipe.document() | {"model": None}):
            source, name = split_reference(reference)
            self._parts.append(open_source(source).files())
            own = self._parts[-1].texts
            has_clash = any(self.texts.get(path, text) != text for path, text in own.items())
            self.texts |= {f"{name}/{path}" if has_clash else path: own[path] for path in own}

    def data_hashes(self) -> dict[str, str]:
        """The hash of each other file that the code has read so far, by the file's name."""
        return {path.name: content_hash(path) for path in self._data_files()}

    def teachers(self) -> dict[str, TrainingRecord]:
        """The record of each file of weights that the code has read so far, by the file's name."""
        files = (path for path in self._data_files() if path.suffix.lower() in _WEIGHTS_SUFFIXES)
        return {path.name: _record_of(path, file_stamp(path)) for path in files}

    def _data_files(self) -> list[Path]:
        """Downloads are left out. They are encoders, such as that of a perceptual loss."""
        files = (path for part in self._parts for path in part.data_files)
        downloads = cache_folder()
        return [f for f in files if ".cache" not in f.parts and not f.is_relative_to(downloads)]


@cache
def _record_of(path: Path, stamp: str) -> TrainingRecord:
    try:
        return Checkpoint.read(path).training
    except ForeignCheckpointError:
        return TrainingRecord()  # Nothing is known of its data, so packaging will ask.
