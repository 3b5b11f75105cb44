"""Finding the white-lit source images for synthesis: photos, pairs, or shots of one scene."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from candle_cli.data.dataset import find_data_set
from candle_cli.data.guess.layout import NoPairsError
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import shrink, to_float
from candle_cli.imaging.reading import find_images, read_header, read_image
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.records import verify_folder
from candle_cli.synthetic import shading

Material = Literal["auto", "photos", "pairs", "shots"]


@dataclass(frozen=True)
class Capture:
    """The source files of one view. A shot is an image of it under one white lamp.

    A photo has only `gt`. A pair has `gt` and one shot. With several shots, `gt` is optional.
    """

    scene: str
    gt: Path | None
    shots: tuple[Path, ...] = ()
    shading: Path | None = None
    """The shading file that `candle render` stored, from which the scene can be repainted."""
    origin: str | None = None
    """If the ground truth is a copy, the hash of its original file."""

    @property
    def kind(self) -> str:
        return ("photos", "pairs", "shots")[min(len(self.shots), 2)]

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.gt, *self.shots) if self.gt else self.shots

    @property
    def sources(self) -> tuple[Path, ...]:
        """The files that its new pairs are made from."""
        return (self.shading,) if self.shading else self.files


def find_captures(
    root: Path, material: Material = "auto", progress: Progress = SILENT
) -> list[Capture]:
    if material in ("auto", "pairs"):
        try:
            return _from_pairs(root, progress)
        except NoPairsError:
            if material == "pairs":
                raise
    photos = [root] if root.is_file() else find_images(root)
    verify_folder(root, photos)
    folders: dict[Path, list[Path]] = defaultdict(list)
    for photo in photos:
        folders[photo.parent].append(photo)
    if material == "shots" or (material == "auto" and _are_shots(list(folders.values()))):
        lone = [folder for folder, shots in folders.items() if len(shots) < 2]
        if lone:
            raise CandleError(f"{lone[0]} holds one shot; each scene's folder needs at least two")
        return [
            Capture(_scene(folder, root), None, tuple(shots)) for folder, shots in folders.items()
        ]
    return [Capture(_scene(photo.with_suffix(""), root), photo) for photo in photos]


def _scene(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() if root in path.parents else path.name


def _from_pairs(root: Path, progress: Progress) -> list[Capture]:
    """Use only the training split, so that no validation or test image leaks into training."""
    pairs = find_data_set(root, progress).splits.get("train", [])
    if not pairs:
        raise CandleError(f"{root} has no training split; name the split's own folder to use it")
    # CL3AN keeps its coloured inputs beside its white-lit ones.
    white = [pair for pair in pairs if "in_cr" not in pair.name.lower().split("/")]
    shots: dict[tuple[str, Path], list[Path]] = defaultdict(list)
    for pair in white or pairs:
        shots[pair.scene, pair.gt].append(pair.input)
    origins = {pair.gt: pair.origin for pair in pairs}
    return [
        Capture(scene, gt, tuple(files), _shading_of(gt), origins[gt])
        for (scene, gt), files in shots.items()
    ]


def _shading_of(gt: Path) -> Path | None:
    path = gt.parent.parent / shading.FOLDER / f"{gt.stem}.npz"
    return path if path.is_file() else None


def _are_shots(folders: list[list[Path]]) -> bool:
    """Whether each folder shows one viewpoint: its first and last images have the same edges."""
    if any(len(shots) < 2 for shots in folders):
        return False
    return all(_share_edges(shots[0], shots[-1]) for shots in islice(folders, 5))


def _share_edges(first: Path, second: Path) -> bool:
    try:
        if read_header(first).size != read_header(second).size:
            return False
        small = [to_float(shrink(read_image(path), 128)).mean(2) for path in (first, second)]
    except CandleError:
        return False
    edges = [np.abs(cv2.Laplacian(np.log(grey + 0.04), -1)).ravel() for grey in small]
    return all(map(np.std, edges)) and bool(np.corrcoef(np.stack(edges))[0, 1] > 0.45)
