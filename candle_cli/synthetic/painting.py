"""Giving a rendered scene random colours and textures, so that one render gives many samples."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, resize, size_of
from candle_cli.imaging.color import brightness, to_linear
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic import lamps
from candle_cli.synthetic.patterns import draw_cloth, dye, plain_colours
from candle_cli.synthetic.relief import blur, blur_within, log_uniform, smooth_noise
from candle_cli.synthetic.shading import BACKDROPS, Shading, decode_light

_WHITE = 0.85
_BACKDROP_SHARES = {"paper": 0.48, "cloth": 0.23, "material": 0.11, "dyed": 0.12, "black": 0.06}


@dataclass(frozen=True)
class PaintedScene:
    """A `Scene` whose shadows come from a render."""

    gt: Image
    albedo: Image
    gloss: Image
    ambient: Image
    shading: Shading
    sheen: float = 0.0
    """How strongly surfaces reflect each lamp as a broad patch of light, as varnish does."""

    def in_light_tent(self) -> "PaintedScene":
        """The scene with a flatter ground truth, lit from all sides, as in the challenge's tracks.

        The sides of objects are nearly as bright as their tops, and glossy black is dark grey.
        """
        gt = self.albedo * self.ambient[..., None] ** 0.4 + 0.025 * self.gloss[..., None]
        return replace(self, gt=gt)

    def under(self, colours: Image, fill: Image | float, rng: Generator) -> Image:
        # The lamps stand in an arc around the camera. A lone lamp is seldom behind the scene.
        # With several lamps, the middle one is seldom used, since it would fill in the shadows.
        count = len(self.shading.diffuse)
        in_front = np.sin(np.linspace(0.3, np.pi - 0.3, count))
        weights = in_front if len(colours) == 1 else 1.1 - in_front**6
        chosen = rng.choice(count, len(colours), replace=False, p=weights / weights.sum())
        return self.under_lamps(chosen.tolist(), colours, fill, rng)

    def under_lamps(
        self, chosen: list[int], colours: Image, fill: Image | float, rng: Generator
    ) -> Image:
        size = size_of(self.gt)
        diffuse, specular = [], []
        for lamp in chosen:
            direct = resize(decode_light(self.shading.diffuse[lamp]), size)
            beam = lamps.draw_beam(size, rng, is_alone=len(chosen) == 1)
            beam /= float((direct * beam).mean()) + 0.02 * float(beam.mean()) + 1e-6
            diffuse.append(direct * beam)
            specular.append(resize(decode_light(self.shading.specular[lamp]), size) * beam)
        arriving = np.stack(diffuse, -1)
        lit = (arriving @ colours) * self.albedo
        # Light bounces into the shadows from the walls, which are dark without ambient light.
        total, bounce = colours.sum(0), min(2 * float(np.mean(fill)), 0.2)
        from_walls = total * bounce * rng.uniform(0.1, 1) + fill * float(total.mean())
        # The table lights the objects, and the objects cast a glow of their colour on the table.
        is_object = resize((self.shading.label >= BACKDROPS).astype(np.float32), size)[..., None]
        from_table, from_objects = (
            resize(blur(resize(lit * part, (24, 24)), rng.uniform(0.7, 2)), size)
            for part in (1 - is_object, is_object)
        )
        from_near = (from_objects + from_table * is_object) * log_uniform(rng, 0.03, 0.5)
        lit += (self.ambient[..., None] * from_walls + from_near) * self.albedo
        lit += (np.stack(specular, -1) @ colours) * self.gloss[..., None]
        if self.sheen:  # A sheen has the lamp's colour, and is weaker on dark surfaces.
            patches = np.exp(np.dstack([smooth_noise(size, 3, rng) for _ in chosen]).clip(max=1.5))
            strength = self.sheen * brightness(self.albedo)[..., None] ** 0.5
            lit += ((arriving * patches) @ colours) * strength
        return lit


def paint(
    shading: Shading, prints: Image, size: Size, rng: Generator, *, natural: bool = False
) -> PaintedScene:
    """Give each part its scanned colours, a texture from `prints`, or a plain grainy colour.

    With `natural`, every scanned object keeps its own colours, and the table is white paper.
    The exposure is a studio camera's: white paper is nearly white, and a dark scene is dark.
    """
    count, label = len(shading.scanned), shading.label.astype(np.intp)
    own = shading.scanned & (rng.random(count) < (1 if natural else 0.75))
    printed = ~own & (rng.random(count) < 0.45)
    grain = rng.uniform(0, 0.7, count) * (rng.random(count) < 0.5)
    gloss = rng.uniform(0, 0.9, count) * (rng.random(count) < 0.7)
    gloss[:BACKDROPS] *= 0.1

    pattern = to_linear(_wrap(prints, shading.uv, label, count, rng))
    texture = 1 + grain.astype(np.float32)[label] * (2 * np.sqrt(brightness(pattern)) - 1)
    albedo = plain_colours(count, rng).take(label, 0) * texture[..., None]
    scans = to_linear(shading.albedo) * np.float32(rng.uniform(0.8, 1.4))
    if rng.random() < 0.2 and not natural:
        scans = scans[..., rng.permutation(3)]
    np.copyto(albedo, 0.9 * pattern + 0.003, where=printed[label][..., None])
    np.copyto(albedo, np.clip(scans, 0.003, 0.9), where=own[label][..., None])

    paper = np.float32(rng.uniform(0.77, 0.88) * _faint_tint(rng))
    kind = rng.choice(list(_BACKDROP_SHARES), p=list(_BACKDROP_SHARES.values()))
    cover = paper if natural or kind == "paper" else _backdrop(kind, shading, prints[0], rng)
    is_on_paper = kind != "black" and rng.random() < 0.6
    is_covered = np.arange(count) == 0
    if kind in ("dyed", "material") and not natural and rng.random() < 0.4:
        # One material fills the view, so that its colour is not always taken for a lamp's.
        is_covered |= rng.random(count) < 0.9
        is_on_paper, gloss = False, np.where(is_covered, 0.1 * gloss, gloss)
    np.copyto(albedo, cover, where=is_covered[label][..., None])
    np.copyto(albedo, paper if is_on_paper else cover, where=(label == 1)[..., None])
    # A camera's tone curve deepens dark colours, and so saturates them.
    albedo = _WHITE * (albedo / _WHITE) ** np.float32(rng.uniform(1.15, 1.6))
    # Labels have one sample a pixel, so their outlines need smoothing.
    outline = cv2.morphologyEx(shading.label, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    np.copyto(albedo, cv2.GaussianBlur(albedo, (3, 3), 0.6), where=outline[..., None])

    # Even the best studio light varies a little across the view.
    evenness = rng.uniform(0.88, 1.02) * (1 + smooth_noise(size, 2, rng) * rng.uniform(0, 0.03))
    albedo = resize(albedo, size) * evenness[..., None]
    shine = resize(gloss.astype(np.float32)[label], size)
    # Broad lights from above leave the table nearly even, and the sides of objects dimmer.
    sky = decode_light(shading.ambient)
    on_objects = sky ** rng.uniform(0.9, 1.5) * rng.uniform(0.6, 0.95)
    on_table = 1 - (1 - sky) * rng.uniform(0.45, 0.9)
    ambient = resize(np.where(label < BACKDROPS, on_table, on_objects), size)
    gt = albedo * ambient[..., None] + (0.004 * shine * ambient)[..., None]
    has_sheen = not natural and rng.random() < 0.3
    sheen = log_uniform(rng, 0.03, 0.25) if has_sheen else 0.0
    return PaintedScene(gt, albedo, shine, ambient, shading, sheen)


def _faint_tint(rng: Generator) -> Image:
    """White is never quite neutral: mostly a little blue, and sometimes a little warm."""
    return 1 + rng.normal(0.025, 0.03) * np.array([-1, 0, 1]) + rng.normal(0, 0.006, 3)


def _backdrop(kind: str, shading: Shading, material: Image, rng: Generator) -> Image:
    """The albedo of the table's cover, at every pixel or as one colour."""
    if kind == "black":
        return np.full(3, log_uniform(rng, 0.001, 0.02), np.float32)
    texture = draw_cloth(max(128, len(material)), rng) if kind == "cloth" else material
    if kind == "dyed":
        texture = dye(material, rng)
    # The stored coordinates are whole numbers, which would make stripes jagged.
    uv = blur_within(shading.uv, shading.label < BACKDROPS, 1)
    if kind == "cloth":  # Folds bend the pattern.
        size, bend = size_of(uv), rng.uniform(0, 4)
        uv += np.dstack([smooth_noise(size, int(rng.integers(3, 10)), rng) * bend for _ in "uv"])
    angle, scale = rng.uniform(0, 2 * np.pi), len(texture) / 255 * log_uniform(rng, 0.9, 2.2)
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    turn = np.array([[cos, sin], [-sin, cos]], np.float32)
    return to_linear(_look_up(texture, (uv - 128) @ turn + len(texture) / 2))


def _look_up(texture: Image, places: Image) -> Image:
    return cv2.remap(texture, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)  # type: ignore[call-overload]


def _wrap(prints: Image, uv: Image, label: Image, parts: int, rng: Generator) -> Image:
    """Texture each part with a random region of the `prints`, which are laid side by side."""
    count, side = len(prints), prints.shape[1]
    starts = rng.uniform(0, (count * side, side), (parts, 2)).astype(np.float32)
    scales = np.exp(rng.uniform(0, 1.4, parts)).astype(np.float32) * (side / 255)
    places = uv * scales[label][..., None] + starts.take(label, 0)
    return _look_up(np.hstack(list(prints)), places)
