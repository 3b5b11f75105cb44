"""Quick checks of many files, from their headers alone."""

from collections.abc import Sequence
from pathlib import Path

from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.images import Header, Size, read_header
from candle_cli.imaging.profiles import profile_clash
from candle_cli.runtime.progress import SILENT, Progress


def describe(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def check_same_size(groups: Sequence[Sequence[Path]], progress: Progress = SILENT) -> None:
    """Every file must open, and the files of a group must have one size."""
    sizes: dict[Path, Size] = {}
    problems = []
    for first, *others in progress.track("checking", groups, len(groups)):
        try:
            sizes |= {
                path: read_header(path).size for path in (first, *others) if path not in sizes
            }
        except CandleError as error:
            problems.append(str(error))
            continue
        problems += (
            f"{first} is {describe(sizes[first])} but {other} is {describe(sizes[other])}"
            for other in others
            if sizes[other] != sizes[first]
        )
    if problems:
        raise CandleError(
            f"{counted(len(problems), 'problem')} in the images: {name_some(problems, 3)}"
        )


def profile_note(pairs: Sequence[tuple[Path, Header, Header]]) -> str | None:
    """Of images, each with its header and its truth's, those in another colour space."""
    clashes = [
        f"{path} ({clash})"
        for path, own, gt in pairs
        if (clash := profile_clash(own.profile, gt.profile))
    ]
    if not clashes:
        return None
    return (
        f"the colour profile differs from the truth's in {counted(len(clashes), 'image')}: "
        f"{name_some(clashes, 3)}. Values are compared as stored, so convert them to one profile"
    )
