"""The JSON files that describe a data set: `prepare`'s manifest, and the synthetic marker file."""

import os
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from candle_cli.data.pairs import Pair
from candle_cli.runtime.settings import Settings, Stored

MANIFEST = "candle-data.json"
PAIR_LIST = "pairs.csv"
SYNTHETIC_MARKER = "candle-synth.json"
"""The marker file that `synth` and `render` write. Training on their output counts as extra data.
"""
SYNTHETIC_SHEET = "contact-sheet.png"


class PairFiles(Settings):
    """A pair's files, as paths relative to a folder. `truth` is the ground truth."""

    input: str
    truth: str
    depth: str | None = None
    normal: str | None = None

    @classmethod
    def of(cls, pair: Pair, root: Path) -> "PairFiles":
        """The files' paths from `root`. A file outside it keeps its whole path."""
        paths = (pair.input, pair.gt, pair.depth, pair.normal)
        names = {
            key: (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
            for key, path in zip(PairFiles.model_fields, paths, strict=True)
            if path
        }
        return PairFiles(**names)

    def below(self, root: Path) -> tuple[Path, Path, Path | None, Path | None]:
        depth, normal = (root / name if name else None for name in (self.depth, self.normal))
        return root / self.input, root / self.truth, depth, normal


class ManifestEntry(PairFiles):
    """One prepared pair. `origin` and `native` are missing in format version 1."""

    name: str
    scene: str
    origin: str | None = None
    input_origin: str | None = None
    """The hashes of the original ground truth and input. The input's is new in version 3."""
    native: PairFiles | None = None
    """The files that were copied, relative to the manifest's `source`."""
    is_derived: bool = False
    """Whether the native files were themselves made from `origin`, as synthetic pairs are."""


class Manifest(Stored):
    """The list of a prepared folder's pairs, by split."""

    format_version: int = 3
    size: tuple[int, int]
    validation_share: float | None = None
    """The share that `prepare` was asked to hold out. It is new in version 3."""
    allowed: tuple[str, ...] = ()
    """The checks that were overridden to prepare it, which training inherits."""
    synthetic: bool = False
    source: tuple[str, ...] = ()
    """The original folder as an absolute path, and as a relative one in case both were moved."""
    splits: dict[str, list[ManifestEntry]]

    def document(self) -> dict[str, object]:
        return self.model_dump()  # Pydantic's JSON mode refuses file names that are not UTF-8.

    def source_folder(self, root: Path) -> Path | None:
        """The folder that `root` was prepared from, if that is known. It may no longer exist."""
        places = [Path(os.path.normpath(root.resolve() / place)) for place in self.source]
        return next((place for place in places if place.is_dir()), places[0] if places else None)

    def pairs(self, root: Path) -> dict[str, list[Pair]]:
        source = self.source_folder(root)

        def pair(entry: ManifestEntry) -> Pair:
            native = None
            if source and entry.native:
                origin = entry.origin if entry.is_derived else None
                native = Pair(entry.name, entry.scene, *entry.native.below(source), origin)
            origins = (entry.origin, True, native, entry.input_origin)
            return Pair(entry.name, entry.scene, *entry.below(root), *origins)

        return {split: list(map(pair, entries)) for split, entries in self.splits.items()}


class SourceScene(Settings):
    """The real scene that a synthetic scene was made from."""

    model_config = ConfigDict(extra="ignore")

    scene: str
    truth: str | None = None
    """The `sampled_hash` of its ground truth, by which training recognises it in another set."""


class Marker(Stored):
    """The marker file of a synthetic folder, which says how the folder was made."""

    format_version: int = 2
    command: str = ""
    settings: dict[str, Any] = Field(default_factory=dict)
    origins: dict[str, SourceScene] = Field(default_factory=dict)
    """The key is the scene number at the start of each pair's name."""
