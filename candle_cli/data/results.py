"""Matching a set of pictures with their truths, their inputs, or another run's results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from candle_cli.data.guess.groups import guess_scenes
from candle_cli.data.guess.names import Folders, ParsedName, core_of, fold_case, parse_names
from candle_cli.data.guess.partners import mixed_roles, pair_versions, pair_with_gt
from candle_cli.data.manifest import SYNTHETIC_SHEET
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path

_PREFERRED = {
    "result": ("result", None, "input"),  # Results often keep their inputs' names.
    "input": ("input", None),
    "truth": ("truth", None),
}


def _parsed(pictures: Iterable[ImageFile]) -> list[ParsedName]:
    return parse_names([picture.name for picture in pictures])


def select_role(
    role: str, pictures: Sequence[ImageFile], progress: Progress = SILENT
) -> list[ImageFile]:
    """The pictures of one role (result, input or truth), from a folder that mixes roles.

    A notice says what was left out. Any other folder is kept whole.
    """
    names = _parsed(pictures)
    mixed = mixed_roles(names)
    is_certain = any(name.is_certain for name in names)
    if role == "result" and not is_certain and not mixed & {"result", None}:
        return list(pictures)  # `lamp_low` and `lamp_high` may well be two results.
    for wanted in _PREFERRED[role]:
        if wanted in mixed:
            sides: dict[bool, list[ImageFile]] = {True: [], False: []}
            for picture, name in zip(pictures, names, strict=True):
                sides[name.role == wanted].append(picture)
            kept, rest = sides[True], sides[False]
            doubt = ", though named as inputs" if (role, wanted) == ("result", "input") else ""
            progress.notice(
                f"took {counted(len(kept), 'image')} as {role}s{doubt} "
                f"({name_some((picture.path for picture in kept), 2)}), and left out {len(rest)} "
                f"({name_some((picture.name for picture in rest), 3)})"
            )
            return kept
    return list(pictures)


def match_ground_truth(
    pictures: Sequence[ImageFile],
    folder: Path,
    *,
    partial: bool = False,
    noun: str = "prediction",
    progress: Progress = SILENT,
) -> list[ImageFile]:
    """Each picture's truth. Unless `partial`, every truth must be used too."""
    gts = [gt for gt in list_images(folder) if gt.name.name != SYNTHETIC_SHEET]
    names = _parsed(pictures)
    if not _have_same_names(pictures, gts):
        gts = select_role("truth", gts, progress)
    elif mixed_roles(names) >= {"input", "truth"}:
        progress.notice(
            f"each {noun} was paired with its namesake in {folder}, though those look like inputs "
            "and truths; if they are, name the truths' own folder"
        )
    found = [None if n is None else gts[n] for n in pair_with_gt(names, _parsed(gts))]
    used = set(found)
    lone = [picture.name for picture, gt in zip(pictures, found, strict=True) if gt is None]
    unused = [gt.name for gt in gts if gt not in used]
    problems = []
    if lone:
        problems.append(
            f"no ground truth in {folder} for {counted(len(lone), noun)}: {name_some(lone)}"
        )
    if unused:
        problems.append(
            f"no {noun} for {counted(len(unused), 'truth')} in {folder}: {name_some(unused)}"
        )
    if lone or (unused and not partial):
        raise CandleError("\n".join(problems) + ("" if lone else " (--partial allows that)"))
    for problem in problems:
        progress.notice(problem)
    matched = [gt for gt in found if gt]
    _refuse_copies(pictures, names, matched)
    _report_pairs(pictures, matched, progress)
    return matched


def _have_same_names(pictures: Sequence[ImageFile], gts: Sequence[ImageFile]) -> bool:
    """Whether two sets of different files have the same names."""
    stems = [{fold_case(str(p.name.with_suffix(""))) for p in side} for side in (pictures, gts)]
    return stems[0] == stems[1] and real_path(pictures[0].path) not in {
        real_path(gt.path) for gt in gts
    }


def _refuse_copies(
    pictures: Sequence[ImageFile], names: Sequence[ParsedName], gts: Sequence[ImageFile]
) -> None:
    seen: dict[tuple[ImageFile, str], dict[str | None, ImageFile]] = defaultdict(dict)
    for picture, name, gt in zip(pictures, names, gts, strict=True):
        roles = seen[gt, name.core]
        roles[name.role] = picture
        if roles.keys() >= {"input", "truth"} and name.core == core_of(gt.name.stem):
            raise CandleError(
                f"{roles['input'].path} and {roles['truth'].path} are named as an input and its "
                "truth; put the images to be used in a folder of their own"
            )


def _report_pairs(
    pictures: Sequence[ImageFile], partners: Sequence[ImageFile], progress: Progress
) -> None:
    """Show an example of the pairs whose names differ."""
    differing = [
        (picture, partner)
        for picture, partner in zip(pictures, partners, strict=True)
        if fold_case(str(picture.name.with_suffix("")))
        != fold_case(str(partner.name.with_suffix("")))
    ]
    if differing:
        shared = len(set(partners))
        among = f", among {counted(shared, 'partner')}" if shared < len(partners) else ""
        progress.notice(
            f"paired {counted(len(differing), 'image')} by a part of the name{among}: "
            + name_some(
                (f"{picture.name} with {partner.path}" for picture, partner in differing), 2
            )
        )


def match_versions(
    pictures: Sequence[ImageFile],
    others: Sequence[ImageFile],
    where: Path,
    *,
    partial: bool = False,
    progress: Progress = SILENT,
) -> list[ImageFile]:
    """For each picture, its version among `others`: another run's result, or its input."""
    found = [
        None if n is None else others[n] for n in pair_versions(_parsed(pictures), _parsed(others))
    ]
    if lacking := [
        picture.name for picture, other in zip(pictures, found, strict=True) if other is None
    ]:
        raise CandleError(f"{where} lacks {counted(len(lacking), 'image')}: {name_some(lacking)}")
    used = set(found)
    if not partial and (extra := [other.name for other in others if other not in used]):
        raise CandleError(f"only {where} has {name_some(extra)}")
    matched = [other for other in found if other]
    _report_pairs(pictures, matched, progress)
    return matched


def check_distinct(pictures: Sequence[ImageFile]) -> None:
    """`a.png` beside `a.jpg` would count one image twice."""
    seen: dict[PurePath, ImageFile] = {}
    for picture in pictures:
        other = seen.setdefault(picture.name.with_suffix(""), picture)
        if other is not picture:
            raise CandleError(f"{other.path} and {picture.path} are the same image twice; keep one")


def check_one_version(pictures: Sequence[ImageFile], gts: Sequence[ImageFile]) -> None:
    """Refuse `0.png` beside `0_MyNet.png`, or `0_out.png` beside `0_pred.png`, throughout."""
    stems: dict[tuple[PurePath, ImageFile], dict[str, ImageFile]] = defaultdict(dict)
    for picture, gt in zip(pictures, gts, strict=True):
        stems[picture.name.parent, gt][fold_case(picture.name.stem)] = picture
    twins = [
        (group[short], group[stem])
        for group in stems.values()
        for stem in group
        if (short := stem.rpartition("_")[0]) in group and not stem[len(short) + 1 :].isdigit()
    ]
    results: dict[tuple[Folders, str], ImageFile] = {}
    for picture, name in zip(pictures, _parsed(pictures), strict=True):
        if name.role == "result":
            other = results.setdefault((name.place.folders, name.core), picture)
            twins += [(other, picture)] if other is not picture else []
    if 3 * len(twins) >= len(pictures):
        raise CandleError(
            f"{twins[0][0].path} and {twins[0][1].path} have one truth, and either may be the "
            "result; keep the results in a folder of their own or, if both are results, name "
            "their inputs with --inputs"
        )


def scenes_of(pictures: Sequence[ImageFile], gts: Sequence[ImageFile]) -> list[str]:
    return guess_scenes(_parsed(pictures), _parsed(gts), [gt.path for gt in gts])
