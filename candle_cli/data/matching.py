"""Matching a set of pictures with their truths, their inputs, or another run's results."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from candle_cli.data.names import Counterparts, place_of, role_of, scene_of
from candle_cli.data.pairs import settle_scenes
from candle_cli.data.pictures import Picture, folder_pictures
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.progress import SILENT, Progress


def only(role: str, pictures: Sequence[Picture]) -> list[Picture]:
    """The inputs, or the truths, of a folder that holds both. Any other folder is kept whole."""
    roles = [role_of(picture.name) for picture in pictures]
    if "truth" in roles and "input" in roles:
        return [picture for picture, found in zip(pictures, roles, strict=True) if found == role]
    return list(pictures)


def choose(role: str, pictures: Sequence[Picture], progress: Progress = SILENT) -> list[Picture]:
    """The results, inputs or truths among a folder's pictures."""
    return only("truth" if role == "truth" else "input", pictures)


def match_truths(
    pictures: Sequence[Picture],
    folder: Path,
    *,
    partial: bool = False,
    noun: str = "prediction",
    progress: Progress = SILENT,
) -> list[Picture]:
    """Each picture's truth. Unless `partial`, every truth must be used too."""
    truths = only("truth", folder_pictures(folder))
    counterparts = Counterparts((truth.name, truth) for truth in truths)
    found = [counterparts.find(picture.name) for picture in pictures]
    used = set(found)
    lone = [picture.name for picture, truth in zip(pictures, found, strict=True) if truth is None]
    unused = [] if partial else [truth.name for truth in truths if truth not in used]
    problems = []
    if lone:
        problems.append(
            f"no ground truth in {folder} for {counted(len(lone), noun)}: {name_some(lone)}"
        )
    if unused:
        problems.append(
            f"no {noun} for {counted(len(unused), 'truth')} in {folder}: {name_some(unused)}"
        )
    if problems:
        raise CandleError("\n".join(problems) + ("" if lone else " (--partial allows that)"))
    return [truth for truth in found if truth]


def match_alike(
    pictures: Sequence[Picture], others: Sequence[Picture], where: Path, *, partial: bool = False
) -> list[Picture]:
    """For each picture, the one of `others` with the same name: another run's, or its input."""
    counterparts = Counterparts((other.name, other) for other in others)
    found = [counterparts.find(picture.name, shared=False) for picture in pictures]
    if lacking := [
        picture.name for picture, other in zip(pictures, found, strict=True) if other is None
    ]:
        raise CandleError(f"{where} lacks {counted(len(lacking), 'image')}: {name_some(lacking)}")
    used = set(found)
    if not partial and (extra := [other.name for other in others if other not in used]):
        raise CandleError(f"only {where} has {name_some(extra)}")
    return [other for other in found if other]


def check_distinct(pictures: Sequence[Picture]) -> None:
    """`a.png` beside `a.jpg` would count one image twice."""
    seen: dict[PurePath, Picture] = {}
    for picture in pictures:
        other = seen.setdefault(picture.name.with_suffix(""), picture)
        if other is not picture:
            raise CandleError(f"{other.path} and {picture.path} are the same image twice; keep one")


def scenes_of(pictures: Sequence[Picture], truths: Sequence[Picture]) -> list[str]:
    named = [
        "/".join((*place_of(truth.name.parts[:-1]).outer, scene_of(picture.name.stem)))
        for picture, truth in zip(pictures, truths, strict=True)
    ]
    return settle_scenes(named, [truth.path for truth in truths])
