"""What `prepare` and `synth` recorded about images, found from wherever the images lie."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from candle_cli.data.manifest import MANIFEST, SYNTHETIC_MARK, Manifest, MarkOrigins, Origin
from candle_cli.data.names import is_distinguishing, scene_of
from candle_cli.data.pairs import Pair
from candle_cli.data.scenes import merge_scenes
from candle_cli.errors import CandleError
from candle_cli.imaging.io import IMAGE_SUFFIXES
from candle_cli.runtime.settings import read_text
from candle_cli.storage.files import find_files, real_path


@dataclass(frozen=True)
class _Home:
    """What one folder's manifest or mark says."""

    synthetic: bool = False
    copies: dict[Path, Pair] = field(default_factory=dict)
    """By input."""
    origins: dict[str, Origin] = field(default_factory=dict)


class Lineage:
    """Reads each manifest and mark once. Links are followed, so a subset of links is known too."""

    def __init__(self, root: Path) -> None:
        self._root = real_path(root)
        self._homes: dict[Path, _Home | None] = {}
        self._above: dict[Path, list[_Home]] = {}

    def is_synthetic(self, files: Iterable[Path]) -> bool:
        return (self._root / SYNTHETIC_MARK).is_file() or any(
            home.synthetic for file in files for home in self._homes_of(real_path(file))
        )

    def inherit(self, pairs: list[Pair]) -> list[Pair]:
        """The pairs with their origins and native files. Those of one real scene are joined."""
        heirs, sources = [], []
        for pair in pairs:
            path, source = real_path(pair.input), f"own {pair.scene}"
            for home in self._homes_of(path):
                if copy := home.copies.get(path):
                    pair = replace(pair, origin=copy.origin, is_copy=True, native=copy.native)
                    source = f"{id(home)} {copy.scene}"
                elif origin := home.origins.get(scene_of(path.stem)):
                    pair, source = replace(pair, origin=origin.truth), f"{id(home)} {origin.scene}"
            heirs.append(pair)
            sources.append(source)
        scenes = merge_scenes([pair.scene for pair in heirs], sources)
        return [replace(pair, scene=scene) for pair, scene in zip(heirs, scenes, strict=True)]

    def _homes_of(self, file: Path) -> list[_Home]:
        """A record speaks only for its own split and role folders, not for all that lies below."""
        if file.parent not in self._above:
            steps = zip(file.parents, file.parents[1:], strict=False)
            homes = (self._home(top) for step, top in steps if not is_distinguishing(step.name))
            self._above[file.parent] = list(filter(None, homes))
        return self._above[file.parent]

    def _home(self, folder: Path) -> _Home | None:
        if folder not in self._homes:
            self._homes[folder] = _read_home(folder)
        return self._homes[folder]


def _read_home(folder: Path) -> _Home | None:
    if (folder / MANIFEST).is_file():
        manifest = Manifest.read(folder / MANIFEST)
        copies = {pair.input: pair for pairs in manifest.pairs(folder).values() for pair in pairs}
        return _Home(manifest.synthetic, copies)
    if (mark := folder / SYNTHETIC_MARK).is_file():
        try:
            document = json.loads(read_text(mark))
        except json.JSONDecodeError as error:
            raise CandleError(f"{mark} is not valid JSON: {error}") from error
        return _Home(True, origins=MarkOrigins.parse(document, mark).origins)
    return None


def is_synthetic(folder: Path) -> bool:
    """Whether `synth` or `render` made any image in a folder, or what it was prepared from."""
    files = find_files(folder, IMAGE_SUFFIXES) if folder.is_dir() else [folder]
    return Lineage(folder).is_synthetic(files)
