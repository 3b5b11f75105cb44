"""What a user should know about the pairs that `prepare` has copied."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from candle_cli.data.alignment import SIDE, misalignment
from candle_cli.data.origins import without_held_out
from candle_cli.data.pairs import Pair
from candle_cli.errors import counted, name_some
from candle_cli.imaging.arrays import resize
from candle_cli.imaging.files import profile_note
from candle_cli.imaging.io import read_header, read_image
from candle_cli.imaging.sizes import Size, format_size, scaled_size
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress

MOST_STRETCH = 1.02


def review(
    splits: Mapping[str, Sequence[Pair]], sources: Sequence[Pair], size: Size, progress: Progress
) -> list[str]:
    """`sources` are the pairs that were copied, in the order of the copies in `splits`."""
    header = cache(read_header)
    sizes = [header(pair.input).size for pair in sources]
    copies = [pair for pairs in splits.values() for pair in pairs]
    notes = (
        *_resizing(sizes, size),
        profile_note([(pair.input, header(pair.input), header(pair.gt)) for pair in sources]),
        _misaligned(copies, sources, sizes, progress),
        _held_out(splits),
    )
    return list(filter(None, notes))


def _resizing(sizes: Sequence[Size], size: Size) -> Iterator[str]:
    def stretch(own: Size) -> float:
        ratio = max(own) / min(own) / (max(size) / min(size))
        return max(ratio, 1 / ratio)

    def sources(found: Sequence[Size]) -> str:
        kinds = name_some(map(format_size, dict.fromkeys(found)), 3)
        return f"{counted(len(found), 'pair')} from {kinds} to {format_size(size)}"

    if stretched := [own for own in sizes if stretch(own) > MOST_STRETCH]:
        most = max(map(stretch, stretched)) - 1
        yield f"stretched {sources(stretched)}, changing shapes by up to {most:.0%}"
    if small := [own for own in sizes if max(own) < max(size) or min(own) < min(size)]:
        yield (
            f"enlarged {sources(small)}, which adds no detail; a smaller size, "
            "here and in the recipe's working_size, would train faster"
        )


def _misaligned(
    copies: Sequence[Pair], sources: Sequence[Pair], sizes: Sequence[Size], progress: Progress
) -> str | None:
    def check(index: int) -> str | None:
        small = scaled_size(sizes[index], min(1, SIDE / max(sizes[index])))
        images = [read_image(path) for path in (copies[index].input, copies[index].gt)]
        if max(images[0].shape) < max(small):
            small = scaled_size(small, max(images[0].shape) / max(small))
        how = misalignment(resize(images[0], small), resize(images[1], small), sizes[index][0])
        return how and f"{sources[index].input} ({how})"

    checks = progress.track("checking alignment", map_ahead(check, range(len(copies))), len(copies))
    found = list(filter(None, checks))
    if not found:
        return None
    return f"{counted(len(found), 'pair')} may be misaligned: {name_some(found, 20)}"


def _held_out(splits: Mapping[str, Sequence[Pair]]) -> str | None:
    training = splits.get("train", ())
    kept = set(without_held_out([(training, splits.get("val", ()))])[0])
    if leaks := [pair.name for pair in training if pair not in kept]:
        return (
            f"train and val share a truth, so training leaves out {counted(len(leaks), 'pair')}: "
            f"{name_some(leaks, 3)}"
        )
    return None
