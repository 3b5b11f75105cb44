"""Giving a rendered scene random colours and textures, so that one render gives many samples."""

import colorsys
import string
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, resize, size_of
from candle_cli.imaging.color import brightness, to_linear
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic import camera, lamps
from candle_cli.synthetic.relief import log_uniform
from candle_cli.synthetic.shading import BACKDROPS, Shading, decode_light


@dataclass(frozen=True)
class PaintedScene:
    """A `Scene` whose shadows come from a render."""

    gt: Image
    albedo: Image
    gloss: Image
    ambient: Image
    shading: Shading

    def under(self, colours: Image, fill: float, rng: Generator) -> Image:
        chosen = rng.permutation(len(self.shading.diffuse))[: len(colours)]
        return self.under_lamps(chosen.tolist(), colours, fill, rng)

    def under_lamps(self, chosen: list[int], colours: Image, fill: float, rng: Generator) -> Image:
        size = size_of(self.gt)
        diffuse, specular = [], []
        for lamp in chosen:
            direct = resize(decode_light(self.shading.diffuse[lamp]), size)
            beam = lamps.draw_beam(size, rng) if rng.random() < 0.6 else np.ones_like(direct)
            beam /= float((direct * beam).mean()) + 0.02 * float(beam.mean()) + 1e-6
            diffuse.append(direct * beam)
            specular.append(resize(decode_light(self.shading.specular[lamp]), size) * beam)
        # Light that bounces off the walls keeps the lamps' colour, and reaches into the shadows.
        total = colours.sum(0)
        bounced = total * log_uniform(rng, 0.02, 0.35) + fill * float(total.mean())
        light = np.stack([*diffuse, self.ambient], -1) @ np.vstack([colours, bounced])
        return light * self.albedo + (np.stack(specular, -1) @ colours) * self.gloss[..., None]


def draw_print(side: int, rng: Generator) -> Image:
    """Draw a texture of blocks and text, as on packaging. Its dark edges are not shadows."""

    def ink() -> list[float]:
        return (255 * _plain_colours(1, rng)[0] ** (1 / 2.2)).tolist()

    is_page = rng.random() < 0.35
    pattern = np.full((side, side, 3), [235] * 3 if is_page else ink(), np.uint8)
    for _ in range(rng.integers(0, 3) if is_page else rng.integers(3, 25)):
        corner, extent = rng.integers(0, side, 2), 1 + rng.exponential(side / 6, 2).astype(int)
        if rng.random() < 0.7:
            cv2.rectangle(pattern, corner.tolist(), (corner + extent).tolist(), ink(), -1)
        else:
            cv2.circle(pattern, corner.tolist(), int(extent[0] // 2), ink(), -1, cv2.LINE_AA)
    for _ in range(rng.integers(4, 16)):
        text = "".join(rng.choice(list(string.ascii_letters + "    "), 12))
        place = rng.integers(-side // 4, side, 2).tolist()
        scale = side / 128 * log_uniform(rng, 0.2, 0.8)
        cv2.putText(pattern, text, place, cv2.FONT_HERSHEY_SIMPLEX, scale, ink(), 1, cv2.LINE_AA)
    return pattern


def _plain_colours(count: int, rng: Generator) -> Image:
    """Linear albedos: vivid plastics, muted warm materials, and black to white."""
    colours = []
    for kind, hue, strength, level in rng.random((count, 4)).tolist():
        if kind < 0.35:
            colours.append(colorsys.hsv_to_rgb(hue, 0.7 + 0.29 * strength, 0.15 + 0.65 * level))
        elif kind < 0.62:
            hue = 0.02 + 0.1 * hue if kind < 0.52 else hue
            colours.append(colorsys.hsv_to_rgb(hue, 0.15 + 0.7 * strength, 0.04 + 0.7 * level**2))
        else:
            grey = 0.012 * 5**level if kind < 0.77 else 0.85 - 0.75 * level**2
            colours.append(colorsys.hsv_to_rgb(hue, 0.08 * strength, grey))
    return np.array(colours, np.float32)


def paint(
    shading: Shading, prints: Image, size: Size, rng: Generator, *, natural: bool = False
) -> PaintedScene:
    """Give each part its scanned colours, a texture from `prints`, or a plain grainy colour.

    With `natural`, every scanned object keeps its own colours, and the table is white paper.
    """
    count, label = len(shading.scanned), shading.label.astype(np.intp)
    own = shading.scanned & (rng.random(count) < (1 if natural else 0.6))
    printed = ~own & (rng.random(count) < 0.42)
    plain = _plain_colours(count, rng)
    grain = rng.uniform(0, 0.7, count) * (rng.random(count) < 0.5)
    zoom = np.exp(rng.uniform(0, 1.6, count))
    gloss = rng.uniform(0, 0.9, count) * (rng.random(count) < 0.55)

    backdrop = rng.choice(["paper", "print", "plain", "dark"], p=[0.52, 0.22, 0.16, 0.1])
    backdrop = "paper" if natural else backdrop
    printed[:BACKDROPS] = backdrop == "print"
    zoom[:BACKDROPS] = np.exp(rng.uniform(-0.7, 0.5))
    gloss[:BACKDROPS] *= 0.2 * (backdrop != "dark")
    if backdrop == "paper":
        plain[:BACKDROPS] = rng.uniform(0.55, 0.9) * (1 + rng.normal(0, 0.012, 3))
        grain[:BACKDROPS] *= 0.1
    elif backdrop == "dark":
        plain[:BACKDROPS] = log_uniform(rng, 0.001, 0.02)

    pattern = to_linear(_wrap(prints, shading.uv, label, zoom, rng))
    texture = 1 + grain.astype(np.float32)[label] * (2 * np.sqrt(brightness(pattern)) - 1)
    albedo = plain.take(label, 0) * texture[..., None]
    scans = to_linear(shading.albedo) * np.float32(rng.uniform(0.9, 1.5))
    if rng.random() < 0.4 and not natural:
        scans = scans[..., rng.permutation(3)]
    np.copyto(albedo, 0.85 * pattern + 0.005, where=printed[label][..., None])
    np.copyto(albedo, np.minimum(scans, 0.9), where=own[label][..., None])
    # Labels have one sample a pixel, so their outlines need smoothing.
    outline = cv2.morphologyEx(shading.label, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    np.copyto(albedo, cv2.GaussianBlur(albedo, (3, 3), 0.6), where=outline[..., None])

    albedo, shine = resize(albedo, size), resize(gloss.astype(np.float32)[label], size)
    ambient = resize(decode_light(shading.ambient), size)
    # A studio's ground truth is lit from all sides, so it has less ambient shading.
    softened = ambient if backdrop == "dark" else 0.3 + 0.7 * ambient
    gt = albedo * softened[..., None] + (0.012 * shine * ambient)[..., None]
    level = camera.STUDIO_LEVEL if backdrop == "paper" else camera.GT_LEVEL
    gain = level / camera.white_level(gt)
    return PaintedScene(gt * gain, albedo * gain, shine * gain, ambient, shading)


def _wrap(prints: Image, uv: Image, label: Image, zoom: Image, rng: Generator) -> Image:
    """Texture each part with a random region of the `prints`, which are laid side by side."""
    count, side = len(prints), prints.shape[1]
    starts = rng.uniform(0, (count * side, side), (len(zoom), 2))
    scales = zoom * (side / 255)
    starts[:BACKDROPS] = side * np.array([rng.integers(count) + 0.5, 0.5]) - 128 * scales[0]
    places = uv * scales.astype(np.float32)[label][..., None]
    places += starts.astype(np.float32).take(label, 0)
    sheet = np.hstack(list(prints))
    return cv2.remap(sheet, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)  # type: ignore[call-overload]
