"""The paths of the resized copies that `prepare` writes."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from candle_cli.data.guess.names import fold_case, is_distinguishing, parse_names
from candle_cli.data.guess.partners import pair_with_gt
from candle_cli.data.pairs import Pair
from candle_cli.errors import CandleError
from candle_cli.imaging.files import ImageFile

ROLES = ("input", "gt", "depth", "normal")
"""The attributes of a `Pair` that are files. Each is copied to a folder of that name."""

Copies = dict[str, str]
"""The paths of a pair's copies, by role."""


def name_copies(split: str, pairs: Sequence[Pair], root: Path) -> list[Copies]:
    """Choose the copies' paths, such that `score` can pair the prepared folders by name.

    The copies keep their names if those pair correctly. Otherwise all files of a pair take the
    input's name or, as a last resort, the input's whole path.
    """

    def parts(path: Path) -> list[str]:
        below = (
            path.relative_to(root) if path.is_relative_to(root) else path.relative_to(path.anchor)
        )
        return [part for part in below.parts if part != ".."]

    def own_name(pair: Pair, role: str) -> str:
        path = getattr(pair, role)
        return "/".join([*filter(is_distinguishing, parts(path)[:-1]), path.stem])

    def inputs_name(pair: Pair, _: str) -> str:
        return own_name(pair, "input")

    def whole_path(pair: Pair, _: str) -> str:
        return "-".join([*parts(pair.input)[:-1], pair.input.stem])

    image_suffix = cache(_image_suffix)

    def copy_path(pair: Pair, role: str, name: str) -> str:
        suffix = image_suffix(getattr(pair, role)) if role in ("input", "gt") else ".npy"
        return f"{split}/{role}/{name}{suffix}"

    for naming in (own_name, inputs_name, whole_path):
        copies = [
            {role: copy_path(p, role, naming(p, role)) for role in ROLES if getattr(p, role)}
            for p in pairs
        ]
        clash = _clash(pairs, copies)
        if not clash and (naming is whole_path or _pair_by_name(copies)):
            return copies
    raise CandleError(f"{clash} would be copied to the same file name; rename one")


def _image_suffix(source: Path) -> str:
    """BMP is not compressed, so it is ten times faster to read than PNG. But it has only 8 bits."""
    try:
        return ".png" if ImageFile(source, source, source.read_bytes).has_16_bits() else ".bmp"
    except (CandleError, OSError):
        return ".bmp"  # The error is reported when the file is copied.


def _clash(pairs: Sequence[Pair], copies: Sequence[Copies]) -> str | None:
    """Name two different source files that would get the same copy, if there are any."""
    sources: dict[str, Path] = {}
    for pair, files in zip(pairs, copies, strict=True):
        for role, path in files.items():
            source, name = getattr(pair, role), fold_case(path.rpartition(".")[0])
            if (other := sources.setdefault(name, source)) != source:
                return f"{other} and {source}"
    return None


def _pair_by_name(copies: Sequence[Copies]) -> bool:
    """Whether guessing from the copies' names gives exactly these pairs."""
    inputs, gts = (
        [PurePosixPath(files[role].split("/", 2)[2]) for files in copies]
        for role in ("input", "gt")
    )
    distinct = list(dict.fromkeys(gts))
    try:
        found = pair_with_gt(parse_names(inputs), parse_names(distinct))
    except CandleError:
        return False
    return [None if index is None else distinct[index] for index in found] == gts
