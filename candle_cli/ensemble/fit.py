"""`ensemble --fit`: fit a blend to ground truth, and choose its kind by cross-validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pywt
from scipy.optimize import nnls

from candle_cli.ensemble.blend import LEVELS, WAVELET, band_overlaps, blend_images
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, size_of, to_float
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.sizes import Size
from candle_cli.metrics.fidelity import MAX_PSNR, psnr
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress

KINDS = ("equal", "per_member", "per_band")
"""The kinds of blend, from the fewest parameters to the most."""
FOLDS = 5
MARGIN_DB = 0.01
"""A blend with more parameters is chosen only if it gains this much PSNR."""


@dataclass(frozen=True)
class BlendFit:
    weights: Image
    """members × bands, fitted on all scenes."""
    size: Size
    """The median size of the images, at which the bands are defined."""
    chosen: str
    count: int
    """The number of images that it was fitted on."""
    folds: int
    members: list[float]
    blends: dict[str, float]
    """The mean PSNR of each member, and the cross-validated PSNR of each kind of blend."""


def _wavelet_bands(plane: Image, levels: int) -> list[Image]:
    """The low band, then each level's three detail bands stacked, from coarse to fine."""
    bands = []
    for _ in range(levels):
        plane, details = pywt.dwt2(plane, WAVELET)
        bands.append(np.stack(details))
    return [plane, *reversed(bands)]


def error_products(images: Sequence[Image], gt: Image, size: Size) -> Image:
    """The inner products of the members' errors, as a bands × members × members array.

    With weights w, a blend's squared error in a band is wᵀ·products[band]·w. The bands are those
    of an image of `size`.
    """
    overlaps = band_overlaps(LEVELS, size, size_of(gt))
    levels = overlaps.shape[1] - 1
    products = np.zeros((levels + 1, len(images), len(images)))
    for channel in range(3):
        target = to_float(gt[..., channel])
        errors = [
            _wavelet_bands(to_float(image[..., channel]) - target, levels) for image in images
        ]
        for band, bands in enumerate(zip(*errors, strict=True)):
            rows = np.stack([values.ravel() for values in bands])
            products[band] += rows @ rows.T
    products = np.tensordot(overlaps, products, 1)
    # PSNR is averaged by image, so each image should count alike, however large its error.
    return products / (products.sum(0).trace() + gt.size * 10 ** (-MAX_PSNR / 10))


def _best_weights(products: Image, kind: str) -> Image:
    """The members × bands weights with the least squared error. They are ≥ 0 and sum to 1."""
    count = products.shape[-1]
    if kind == "equal":
        return np.full((count, 1), 1 / count)
    columns = []
    for matrix in products if kind == "per_band" else products.sum(0, keepdims=True):
        # A small ridge term splits the weight evenly between near-identical members.
        ridged = matrix / (matrix.trace() + 1e-30) + 1e-6 * np.eye(count)
        # An extra row asks for a sum of 1. The solution is the constrained one, up to scale.
        system = np.vstack([np.linalg.cholesky(ridged).T, np.ones(count)])
        weights = nnls(system, np.eye(count + 1)[-1])[0]
        columns.append(weights / weights.sum())
    return np.stack(columns, 1)


def fit_blend(
    groups: Sequence[Sequence[ImageFile]],
    gts: Sequence[ImageFile],
    scenes: Sequence[str],
    progress: Progress,
) -> BlendFit:
    """`groups[i]` holds each member's result for `gts[i]`. The folds are split by scene."""
    distinct = {scene: number for number, scene in enumerate(sorted(set(scenes)))}
    if len(distinct) < 2:
        raise CandleError(
            "--fit needs at least two scenes, to test the blend on a scene it was not fitted to"
        )
    folds = np.array([distinct[scene] % FOLDS for scene in scenes])

    def read(index: int) -> tuple[list[Image], Image]:
        return [file.read() for file in groups[index]], gts[index].read()

    def each_image(task: str) -> "enumerate[tuple[list[Image], Image]]":
        return enumerate(progress.track(task, map_ahead(read, range(len(gts)), 1), len(gts)))

    size = sorted((gt.header().size for gt in gts), key=math.prod)[len(gts) // 2]
    products = np.array([error_products(*pair, size) for _, pair in each_image("fitting")])
    held_out = {
        fold: [_best_weights(products[folds != fold].sum(0), kind) for kind in KINDS]
        for fold in set(folds)
    }
    table = []
    for index, (images, gt) in each_image("cross-validating"):
        overlaps = band_overlaps(LEVELS, size, size_of(gt))
        blended = (
            blend_images(images, weights @ overlaps if weights.shape[1] > 1 else weights)
            for weights in held_out[folds[index]]
        )
        table.append(
            [min(psnr(convert(image, np.uint8), gt), MAX_PSNR) for image in images]
            + [min(psnr(blend, gt), MAX_PSNR) for blend in blended]
        )
    means = np.mean(table, 0).tolist()
    blends = dict(zip(KINDS, means[-len(KINDS) :], strict=True))
    chosen = KINDS[0]
    for kind in KINDS[1:]:
        if blends[kind] > blends[chosen] + MARGIN_DB:
            chosen = kind
    weights = _best_weights(products.sum(0), chosen)
    return BlendFit(weights, size, chosen, len(gts), len(held_out), means[: -len(KINDS)], blends)
