"""Checks of the pairs that `prepare` copies: resizing, colour profiles, alignment and overlap."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from candle_cli.data.edges import correlation, edges_of, has_edges
from candle_cli.data.leakage import count_shared
from candle_cli.data.pairs import Pair
from candle_cli.errors import counted, name_some
from candle_cli.imaging.arrays import Image, resize, shrink, size_of
from candle_cli.imaging.reading import read_header, read_image
from candle_cli.imaging.sizes import Size, format_size, scaled_size
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress

MAX_STRETCH = 1.02

ALIGNMENT_SIDE = 384
"""Alignment is checked on images that are downscaled to this long side."""
MIN_SHIFT = 2
MIN_CORRELATION = 0.35
MIN_GAIN = 1.25
"""A shift counts if it multiplies the edges' correlation by this, and reaches `MIN_CORRELATION`."""
_GRID = 4
_UNRELATED_BELOW = {192: 0.12, 96: 0.15, 48: 0.25}
"""For each long side, the edges' correlation that two different scenes stay below.

The right pairs of LOL and SRD reach at least 0.25 at 192 px, and nearly all reach 0.5.
"""


def review_pairs(splits: Mapping[str, Sequence[Pair]], size: Size) -> list[str]:
    """Notes about the original pairs of each split."""
    pairs = [pair for each in splits.values() for pair in each]
    notes = (
        *_resizing_notes([read_header(pair.input).size for pair in pairs], size),
        *_overlap_notes(*(splits.get(split, ()) for split in ("train", "val", "test"))),
    )
    return list(filter(None, notes))


def _resizing_notes(sizes: Sequence[Size], size: Size) -> Iterator[str]:
    def stretch(own: Size) -> float:
        ratio = max(own) / min(own) / (max(size) / min(size))
        return max(ratio, 1 / ratio)

    def sources(found: Sequence[Size]) -> str:
        kinds = name_some(map(format_size, dict.fromkeys(found)), 3)
        # A portrait stays a portrait.
        turned = (sorted(size, reverse=width >= height) for width, height in found)
        targets = " and ".join(dict.fromkeys(format_size((x, y)) for x, y in turned))
        return f"{counted(len(found), 'pair')} from {kinds} to {targets}"

    if stretched := [own for own in sizes if stretch(own) > MAX_STRETCH]:
        most = max(map(stretch, stretched)) - 1
        yield f"stretched {sources(stretched)}, changing shapes by up to {most:.0%}"
    if small := [own for own in sizes if max(own) < max(size) or min(own) < min(size)]:
        yield (
            f"enlarged {sources(small)}, which adds no detail; a smaller size, "
            "here and in the recipe's working_size, would train faster"
        )


def _overlap_notes(train: Sequence[Pair], val: Sequence[Pair], test: Sequence[Pair]) -> list[str]:
    notes = []
    if count := count_shared(val, train):
        notes.append(
            f"train and val have the ground truth of {counted(count, 'training pair')} in common, "
            "so training leaves out their scenes"
        )
    if count := count_shared([*train, *val], test):
        notes.append(
            f"{count} of the {len(test)} test pairs have a ground truth that is also in the "
            "training data. The splits stay as published, and scores on them are marked"
        )
    return notes


def find_misaligned(
    copies: Sequence[Sequence[Path]], originals: Sequence[Path], progress: Progress
) -> list[str | None]:
    """The `misalignment` of each resized input and ground truth. `originals` are the inputs'."""

    def check(index: int) -> str | None:
        size = read_header(originals[index]).size
        small = scaled_size(size, min(1, ALIGNMENT_SIDE / max(size)))
        image, gt = map(read_image, copies[index])
        if max(image.shape) < max(small):
            small = scaled_size(small, max(image.shape) / max(small))
        return misalignment(resize(image, small), resize(gt, small), size[0])

    checks = map_ahead(check, range(len(copies)))
    return list(progress.track("checking alignment", checks, len(copies)))


def misalignment(image: Image, gt: Image, native_width: int = 0) -> str | None:
    """Describe how an input is shifted, flipped or unlike its ground truth, or return None.

    It compares edges, so the lighting does not matter. If the images were downscaled, pass their
    `native_width` to get the shift in original pixels.
    """
    a, b = (edges_of(shrink(each, ALIGNMENT_SIDE)) for each in (image, gt))
    height, width = a.shape[:2]
    if min(height, width) < 24 or a.shape != b.shape:
        return None
    scale = (native_width or size_of(gt)[0]) / width
    if shift := _shift(a, b, (0, 0, width, height), max(width, height) // 4):
        return f"shifted by about {shift * scale:.0f} px"
    still = correlation(a, b)
    for how, axes in (("mirrored", (1,)), ("upside down", (0,)), ("rotated by 180°", (0, 1))):
        signs = np.array([-1 if axis in axes else 1 for axis in (1, 0)], np.float32)
        if correlation(np.flip(a, axes) * signs, b) > max(MIN_CORRELATION, 2 * still):
            return how
    if _are_unrelated(image, gt):
        return "shows another scene"
    if min(height, width) < 24 * _GRID:
        return None
    # A zoom or rotation shifts most cells of a grid. A few shifted cells may just be shadows.
    across, down = width // _GRID, height // _GRID
    cells = [
        _shift(a, b, (column * across, row * down, across, down), max(width, height) // 24)
        for row, column in product(range(_GRID), repeat=2)
    ]
    if 2 * len(shifts := list(filter(None, cells))) >= len(cells):
        return f"parts are shifted by about {np.median(shifts) * scale:.0f} px"
    return None


def _are_unrelated(image: Image, gt: Image) -> bool:
    """Whether both images have edges, and share none at any scale."""
    return all(
        correlation(edges_of(shrink(image, side)), edges_of(shrink(gt, side))) < limit
        for side, limit in _UNRELATED_BELOW.items()
    ) and all(has_edges(shrink(each, max(_UNRELATED_BELOW))) for each in (image, gt))


def _shift(a: Image, b: Image, box: tuple[int, int, int, int], reach: int) -> float | None:
    """The length of the shift that best aligns a box of `a` with `b`, if it clearly helps."""
    left, top, width, height = box
    part = np.ascontiguousarray(a[top : top + height, left : left + width])
    padded = cv2.copyMakeBorder(b, reach, reach, reach, reach, cv2.BORDER_CONSTANT)
    around = padded[top : top + height + 2 * reach, left : left + width + 2 * reach]
    scores = cv2.matchTemplate(around, part, cv2.TM_CCORR_NORMED)
    _, best, _, (x, y) = cv2.minMaxLoc(scores)
    length = math.hypot(x - reach, y - reach)
    is_clear = best > max(MIN_CORRELATION, MIN_GAIN * scores[reach, reach])
    return length if is_clear and length >= MIN_SHIFT else None
