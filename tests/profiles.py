"""Colour profiles for tests, and conversions that do not go through LittleCMS."""

import struct
from itertools import product

import imagecodecs
import numpy as np
from PIL import ImageCms

from candle_cli.imaging.arrays import convert
from candle_cli.imaging.color import to_linear, to_srgb

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
_D65 = (0.3127, 0.329, 1)
DISPLAY_P3 = imagecodecs.cms_profile(
    "rgb",
    whitepoint=_D65,
    primaries=(0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1),
    transferfunction=convert(to_linear(np.linspace(0, 1, 1024)), np.uint16),
)
LINEAR = imagecodecs.cms_profile(
    "rgb", whitepoint=_D65, primaries=(0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1), gamma=1.0
)
# The published matrix from linear sRGB to linear Display P3.
_TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def in_display_p3(image):
    return convert(to_srgb(to_linear(image) @ _TO_P3.T), image.dtype)


def dull_inks():
    """A CMYK profile with one table, whose 16 corners are the Lab colours of the solid inks."""
    cyan, magenta, yellow, black = np.array(list(product((0, 1), repeat=4))).T
    lightness = (255 - 70 * cyan - 90 * magenta - 20 * yellow) * (1 - 0.9 * black)
    corners = np.stack([lightness, 128 + 30 * (magenta - cyan), 128 + 40 * (yellow - cyan)], 1)
    ramp, matrix = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + 4 * ramp + bytes(corners.astype("u1")) + 3 * ramp
    header = struct.pack(">I4xI", 144 + len(table), 2 << 24) + b"prtrCMYKLab " + SRGB[24:128]
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def in_linear_light(image):
    return convert(to_linear(image), np.uint16)
