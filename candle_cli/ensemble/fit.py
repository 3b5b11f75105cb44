"""Learning a blend on validation truth, and judging it on scenes that it was not fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pywt
from scipy.optimize import nnls

from candle_cli.ensemble.blend import LEVELS, WAVELET, band_shares, blend_images
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, size_of, to_float
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.sizes import Size
from candle_cli.metrics.fidelity import MAX_PSNR, psnr
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress

KINDS = ("equal", "per_member", "per_band")
"""From the simplest to the richest."""
FOLDS = 5
MARGIN_DB = 0.01
"""What a richer blend must gain, to be chosen."""


@dataclass(frozen=True)
class Fit:
    weights: Image
    size: Size
    """The median size of the images, at which the bands are counted."""
    chosen: str
    folds: int
    members: list[float]
    blends: dict[str, float]
    """Mean PSNR. The fitted blends' is cross-validated."""


def decompose(plane: Image, levels: int) -> list[Image]:
    """The low band, then each level's three detail bands stacked, from coarse to fine."""
    bands = []
    for _ in range(levels):
        plane, details = pywt.dwt2(plane, WAVELET)
        bands.append(np.stack(details))
    return [plane, *reversed(bands)]


def error_products(images: Sequence[Image], gt: Image, size: Size) -> Image:
    """bands × members × members. A blend's squared error in a band is wᵀ·products·w.

    The bands are those of an image of `size`.
    """
    shares = band_shares(LEVELS, size, size_of(gt))
    levels = shares.shape[1] - 1
    products = np.zeros((levels + 1, len(images), len(images)))
    for channel in range(3):
        target = to_float(gt[..., channel])
        errors = [decompose(to_float(image[..., channel]) - target, levels) for image in images]
        for band, bands in enumerate(zip(*errors, strict=True)):
            rows = np.stack([values.ravel() for values in bands])
            products[band] += rows @ rows.T
    products = np.tensordot(shares, products, 1)
    # PSNR is averaged by image, so each image should count alike, however large its error.
    return products / (products.sum(0).trace() + gt.size * 10 ** (-MAX_PSNR / 10))


def solve(products: Image, kind: str) -> Image:
    """members × bands: the weights of least error that are not negative and sum to 1."""
    count = products.shape[-1]
    if kind == "equal":
        return np.full((count, 1), 1 / count)
    columns = []
    for matrix in products if kind == "per_band" else products.sum(0, keepdims=True):
        # A slight ridge shares the weight between members that are alike.
        ridged = matrix / (matrix.trace() + 1e-30) + 1e-6 * np.eye(count)
        # Up to scale, least squares with a row for the sum has the constrained problem's answer.
        system = np.vstack([np.linalg.cholesky(ridged).T, np.ones(count)])
        weights = nnls(system, np.eye(count + 1)[-1])[0]
        columns.append(weights / weights.sum())
    return np.stack(columns, 1)


def fit_blend(
    groups: Sequence[Sequence[ImageFile]],
    gts: Sequence[ImageFile],
    scenes: Sequence[str],
    progress: Progress,
) -> Fit:
    """`groups` holds, for each truth, the members' pictures of it."""
    distinct = {scene: number for number, scene in enumerate(sorted(set(scenes)))}
    if len(distinct) < 2:
        raise CandleError(
            "--fit needs at least two scenes, to judge the blend on one that it has not seen"
        )
    folds = np.array([distinct[scene] % FOLDS for scene in scenes])

    def read(index: int) -> tuple[list[Image], Image]:
        return [picture.read() for picture in groups[index]], gts[index].read()

    def each_image(task: str) -> "enumerate[tuple[list[Image], Image]]":
        return enumerate(progress.track(task, map_ahead(read, range(len(gts)), 1), len(gts)))

    size = sorted((gt.header().size for gt in gts), key=math.prod)[len(gts) // 2]
    products = np.array([error_products(*pair, size) for _, pair in each_image("fitting")])
    held_out = {
        fold: [solve(products[folds != fold].sum(0), kind) for kind in KINDS] for fold in set(folds)
    }
    table = []
    for index, (images, gt) in each_image("cross-validating"):
        shares = band_shares(LEVELS, size, size_of(gt))
        blended = (
            blend_images(images, weights @ shares if weights.shape[1] > 1 else weights)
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
    weights = solve(products.sum(0), chosen)
    return Fit(weights, size, chosen, len(held_out), means[: -len(KINDS)], blends)
