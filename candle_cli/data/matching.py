"""Matching a folder of results with their ground truth, their inputs, or another run's results.

The pairing rule is that of `guess`. This module adds the checks and messages that `score`,
`ensemble` and packaging need.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path, PurePath

from candle_cli.data.guess.groups import guess_scenes
from candle_cli.data.guess.names import Folders, ParsedName, core_of, fold_case, parse_names
from candle_cli.data.guess.partners import mixed_roles, pair_versions, pair_with_gt
from candle_cli.data.manifest import SYNTHETIC_SHEET
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path

_PREFERRED = {
    "result": ("result", None, "input"),  # Results often keep their inputs' names.
    "input": ("input", None),
    "truth": ("truth", None),
}
"""For each wanted role, the roles to take, best first. None is a name with no role word."""


def _parsed(images: Iterable[ImageFile]) -> list[ParsedName]:
    return parse_names([image.name for image in images])


def select_role(
    role: str, images: Sequence[ImageFile], progress: Progress = SILENT
) -> list[ImageFile]:
    """From a folder that mixes roles (`0_in`, `0_out`, `0_gt`), take the images of one role.

    `role` is "result", "input" or "truth". A notice says what was left out. A folder that does not
    mix roles is returned whole.
    """
    names = _parsed(images)
    mixed = mixed_roles(names)
    is_certain = any(name.is_certain for name in names)
    if role == "result" and not is_certain and not mixed & {"result", None}:
        return list(images)  # `lamp_low` and `lamp_high` may well be two results.
    for wanted in _PREFERRED[role]:
        if wanted in mixed:
            roles = dict(zip(images, (name.role for name in names), strict=True))
            kept = [image for image in images if roles[image] == wanted]
            rest = [image for image in images if roles[image] != wanted]
            doubt = ", though named as inputs" if (role, wanted) == ("result", "input") else ""
            noun = "ground truth" if role == "truth" else f"{role}s"
            progress.notice(
                f"took {counted(len(kept), 'image')} as {noun}{doubt} "
                f"({name_some((image.path for image in kept), 2)}), and left out {len(rest)} "
                f"({name_some((image.name for image in rest), 3)})"
            )
            return kept
    return list(images)


def match_ground_truth(
    images: Sequence[ImageFile],
    folder: Path,
    *,
    partial: bool = False,
    noun: str = "prediction",
    progress: Progress = SILENT,
) -> list[ImageFile]:
    """Find each image's ground truth in `folder`. Unless `partial`, none may be left unused."""
    gts = [gt for gt in list_images(folder) if gt.name.name != SYNTHETIC_SHEET]
    names = _parsed(images)
    if not _have_same_names(images, gts):
        gts = select_role("truth", gts, progress)
    elif mixed_roles(names) >= {"input", "truth"}:
        refuse(
            "inputs-as-gt",
            f"each {noun} has a file of the same name in {folder}, but those look like both inputs "
            "and ground truth. Restore only the inputs, or give a folder of ground truth only",
        )
    found = [None if n is None else gts[n] for n in pair_with_gt(names, _parsed(gts))]
    used = set(found)
    unmatched = [image.name for image, gt in zip(images, found, strict=True) if gt is None]
    unused = [gt.name for gt in gts if gt not in used]
    problems = []
    if unmatched:
        problems.append(
            f"no ground truth in {folder} for {counted(len(unmatched), noun)}: "
            f"{name_some(unmatched)}"
        )
    if unused:
        problems.append(
            f"no {noun} for {counted(len(unused), 'ground truth image')} in {folder}: "
            f"{name_some(unused)}"
        )
    if unmatched or (unused and not partial):
        raise CandleError("\n".join(problems) + ("" if unmatched else " (--partial allows that)"))
    for problem in problems:
        progress.notice(problem)
    matched = [gt for gt in found if gt]
    _refuse_copies(images, names, matched)
    _report_pairs(images, matched, progress)
    return matched


def _have_same_names(images: Sequence[ImageFile], gts: Sequence[ImageFile]) -> bool:
    """Whether two sets have the same names, without being the same files."""
    stems = [{fold_case(str(p.name.with_suffix(""))) for p in side} for side in (images, gts)]
    return stems[0] == stems[1] and real_path(images[0].path) not in {
        real_path(gt.path) for gt in gts
    }


def _refuse_copies(
    images: Sequence[ImageFile], names: Sequence[ParsedName], gts: Sequence[ImageFile]
) -> None:
    """Refuse a folder in which a copy of the ground truth would be scored as a result."""
    seen: dict[tuple[ImageFile, str], dict[str | None, ImageFile]] = defaultdict(dict)
    for image, name, gt in zip(images, names, gts, strict=True):
        roles = seen[gt, name.core]
        roles[name.role] = image
        if roles.keys() >= {"input", "truth"} and name.core == core_of(gt.name.stem):
            raise CandleError(
                f"{roles['input'].path} and {roles['truth'].path} are named as an input and its "
                "ground truth; put the images to be used in a folder of their own"
            )


def _report_pairs(
    images: Sequence[ImageFile], partners: Sequence[ImageFile], progress: Progress
) -> None:
    """Show an example of the pairs whose names differ."""

    def is_same_name(*files: ImageFile) -> bool:
        """One path may have more folders in front: `val/input/hall/1` is `hall/1`."""
        paths = (reversed(file.name.with_suffix("").parts) for file in files)
        return all(fold_case(a) == fold_case(b) for a, b in zip(*paths, strict=False))

    differing = [pair for pair in zip(images, partners, strict=True) if not is_same_name(*pair)]
    if differing:
        shared = len(set(partners))
        among = f", among {counted(shared, 'partner')}" if shared < len(partners) else ""
        progress.line(
            f"paired {counted(len(differing), 'image')} by a part of the name{among}: "
            + name_some((f"{image.name} with {partner.path}" for image, partner in differing), 2)
        )


def match_versions(
    images: Sequence[ImageFile],
    others: Sequence[ImageFile],
    where: Path,
    *,
    partial: bool = False,
    progress: Progress = SILENT,
) -> list[ImageFile]:
    """For each image, find its counterpart among `others`: another run's result, or its input."""
    found = [
        None if n is None else others[n] for n in pair_versions(_parsed(images), _parsed(others))
    ]
    if lacking := [image.name for image, other in zip(images, found, strict=True) if other is None]:
        raise CandleError(f"{where} lacks {counted(len(lacking), 'image')}: {name_some(lacking)}")
    used = set(found)
    if not partial and (extra := [other.name for other in others if other not in used]):
        raise CandleError(f"only {where} has {name_some(extra)}")
    matched = [other for other in found if other]
    _report_pairs(images, matched, progress)
    return matched


def check_distinct(images: Sequence[ImageFile]) -> None:
    """Refuse `a.png` beside `a.jpg`, which would count one image twice."""
    seen: dict[PurePath, ImageFile] = {}
    for image in images:
        other = seen.setdefault(image.name.with_suffix(""), image)
        if other is not image:
            raise CandleError(f"{other.path} and {image.path} are the same image twice; keep one")


def check_one_version(images: Sequence[ImageFile], gts: Sequence[ImageFile]) -> None:
    """Refuse a folder with two results per image, such as `0.png` and `0_MyNet.png`.

    A few such twins are allowed, since they may be different images with similar names.
    """
    stems: dict[tuple[PurePath, ImageFile], dict[str, ImageFile]] = defaultdict(dict)
    for image, gt in zip(images, gts, strict=True):
        stems[image.name.parent, gt][fold_case(image.name.stem)] = image
    twins = [
        (group[short], group[stem])
        for group in stems.values()
        for stem in group
        if (short := stem.rpartition("_")[0]) in group and not stem[len(short) + 1 :].isdigit()
    ]
    results: dict[tuple[Folders, str], ImageFile] = {}
    for image, name in zip(images, _parsed(images), strict=True):
        if name.role == "result":
            other = results.setdefault((name.place.folders, name.core), image)
            twins += [(other, image)] if other is not image else []
    if 3 * len(twins) >= len(images):
        raise CandleError(
            f"{twins[0][0].path} and {twins[0][1].path} have the same ground truth, and either "
            "may be the result; keep the results in a folder of their own or, if both are "
            "results, name their inputs with --inputs"
        )


def check_no_nested_run(images: Sequence[ImageFile], gts: Sequence[ImageFile]) -> None:
    """Refuse `0.png` and `tta/0.png` with one ground truth, whichever program wrote them."""
    by_name = {
        (image.name.with_suffix(""), gt): image for image, gt in zip(images, gts, strict=True)
    }
    for (name, gt), image in by_name.items():
        # Try the path without each stretch of its folders: `tta/hall/0` may repeat `hall/0`.
        for start, end in combinations(range(len(name.parts)), 2):
            if other := by_name.get((PurePath(*name.parts[:start], *name.parts[end:]), gt)):
                raise two_runs(other.path, image.path)


def two_runs(first: Path, second: Path) -> CandleError:
    return CandleError(
        f"{first} and {second} are results of two runs for the same image; give each run a folder "
        "of its own, and keep neither inside the other"
    )


def scenes_of(images: Sequence[ImageFile], gts: Sequence[ImageFile]) -> list[str]:
    """The scene of each image, given its ground truth."""
    return guess_scenes(_parsed(images), _parsed(gts), [gt.path for gt in gts])
