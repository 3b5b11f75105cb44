"""Turning a file's decoded samples into a `Photo`, with its alpha, its profile and its tags."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from candle_cli.errors import CandleError
from candle_cli.imaging import profiles
from candle_cli.imaging.arrays import Image, convert, to_float
from candle_cli.imaging.headers import Header
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.tags import EXIF_ERRORS, Tags, pillows_complaints, says_adobe_rgb

Info = Mapping[str, Any]
"""What a file says beside its pixels, under the keys of Pillow's `Image.info`."""


def exif_in(info: Info) -> PIL.Image.Exif:
    """The file's EXIF, without the orientation that Pillow copies from XMP. Viewers ignore that."""
    if load := info.get("load_exif"):
        return load()
    bare = PIL.Image.Image()
    bare.info = {key: info[key] for key in ("exif", "Raw profile type exif") if info.get(key)}
    return bare.getexif()


def as_photo(samples: NDArray[Any], header: Header, info: Info, name: object) -> Photo:
    has_alpha = samples.shape[2] in ((5,) if header.mode == "CMYK" else (2, 4))
    colours, alpha = (samples[..., :-1], samples[..., -1].copy()) if has_alpha else (samples, None)
    if alpha is not None and (info.get("is_premultiplied") or header.mode in ("RGBa", "La")):
        shares = to_float(alpha)[..., None].clip(1e-6)
        colours = convert(to_float(colours) / shares, colours.dtype)

    tags, is_adobe_rgb, notes = _read_tags(info, header)
    if kind := info.get("damaged_chunk"):
        notes.append(f"its {kind} chunk is damaged, and is left out")
    profile = info.get("icc_profile")
    if colours.shape[2] != 3 and _is_profile_for(profile, colours.shape[2]):  # Grey or CMYK.
        # The result names sRGB outright, in case its EXIF still says Adobe RGB.
        return Photo(profiles.transform(colours, profile), alpha, profiles.srgb(), tags, (*notes,))
    # Editors also attach RGB profiles to grey images.
    if colours.shape[2] == 4 or not _is_profile_for(profile, 3):
        if "icc_profile" in info:
            notes.append("its colour profile is damaged, and is ignored, as viewers ignore it")
        profile = profiles.adobe_rgb() if is_adobe_rgb else _named_profile(info, name)
    colours = np.ascontiguousarray(_as_rgb(colours))
    if not profiles.can_transform(None, profile):  # A scanner's profile converts only one way.
        colours, profile = profiles.transform(colours, profile, profiles.wide()), profiles.wide()
    return Photo(colours, alpha, profile, tags, (*notes,))


def _is_profile_for(profile: object, channels: int) -> bool:
    is_given = isinstance(profile, bytes) and len(profile) > 0
    return is_given and profiles.can_transform(profile, None, channels)


def _as_rgb(colours: NDArray[Any]) -> Image:
    """Grey or CMYK as RGB, for a file that has no profile to say how."""
    if colours.shape[2] == 4:
        paper = to_float(~colours[..., :3]) * to_float(~colours[..., 3:])
        return convert(paper, colours.dtype)
    return colours.repeat(3, 2) if colours.shape[2] == 1 else colours


def _read_tags(info: Info, header: Header) -> tuple[Tags, bool, list[str]]:
    """The tags, whether they say Adobe RGB, and a note if they are damaged."""
    upright_tags = partial(
        Tags.upright, info=info, size=header.size, is_turned=header.orientation > 4
    )
    with pillows_complaints() as complaints:
        try:
            exif = exif_in(info)
            tags, is_adobe_rgb = upright_tags(exif), says_adobe_rgb(exif)
        except (OSError, *EXIF_ERRORS):
            note = "its EXIF is damaged, and is left out"
            return upright_tags(PIL.Image.Exif()), False, [note]
    notes = ["its EXIF is damaged, so some of its tags may be left out"] if complaints else []
    return tags, is_adobe_rgb, notes


def _named_profile(info: Info, name: object) -> bytes | None:
    """The profile of a file that names its colours by numbers. None is sRGB."""
    if points := info.get("code_points"):
        try:
            return profiles.of_code_points(*points)
        except KeyError:
            kind = {16: "HDR (PQ)", 18: "HDR (HLG)"}.get(points[1], "an unusual colour space")
            raise CandleError(
                f"cannot read {name}: it is in {kind}, and has no ICC profile to convert it by; "
                "export it as an SDR image"
            ) from None
    if "srgb" in info or not info.get("gamma"):
        return None
    # Many programs write a gamma of 2.2 for sRGB's curve.
    gamma = None if abs(1 / info["gamma"] - 2.2) < 0.05 else 1 / info["gamma"]
    with suppress(imagecodecs.CmsError, ValueError):  # Viewers ignore impossible values too.
        return profiles.of_chromaticities(info.get("chromaticity"), gamma)
    return None
