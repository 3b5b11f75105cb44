"""Comparing images by their edges, so that the lighting does not matter."""

import math

import cv2
import numpy as np

from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.color import brightness


def _detail(image: Image) -> Image:
    """The log brightness, without its noise and its slow changes."""
    gray = cv2.GaussianBlur(np.log(brightness(to_float(image)) + 0.03), (0, 0), 0.8)
    return cv2.subtract(gray, cv2.GaussianBlur(gray, (0, 0), 3))


def has_edges(image: Image) -> bool:
    """False for a blank image, and for noise, which differs between neighbouring pixels."""
    odd = image[1::2, 1::2]
    even = image[::2, ::2][: odd.shape[0], : odd.shape[1]]
    return bool(_detail(even).std() > 0.01) and correlation(edges_of(even), edges_of(odd)) > 0.5


def edges_of(image: Image) -> Image:
    """Gradients of the log brightness, normalised so that strong shadow edges do not dominate."""
    gray = _detail(image)
    slopes = np.dstack([cv2.Sobel(gray, -1, 1, 0), cv2.Sobel(gray, -1, 0, 1)])
    strength = cv2.magnitude(slopes[..., 0], slopes[..., 1])
    return slopes / (strength + strength.mean() + 1e-3)[..., None]


def correlation(a: Image, b: Image) -> float:
    return float((a * b).sum() / max(math.sqrt((a * a).sum() * (b * b).sum()), 1e-6))
