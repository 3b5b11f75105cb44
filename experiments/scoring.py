"""What the experiments share: pairs in memory, their scores, and Markdown tables."""

from pathlib import Path

import numpy as np

from candle_cli.data.layouts import find_data_set
from candle_cli.data.pairs import split_by_scene
from candle_cli.imaging.colour import to_linear
from candle_cli.imaging.images import convert, read_image
from candle_cli.metrics.fidelity import MAX_PSNR, colour_error, psnr, ssim
from candle_cli.synthetic.captures import find_captures
from candle_cli.synthetic.lamps import LightMix
from candle_cli.synthetic.pairs import LIGHTS
from candle_cli.synthetic.scenes import photograph, scene_from
from candle_cli.training.recipe_files import load_recipe
from candle_cli.training.relit import RelitSource

SMALL_RECIPE = Path(__file__).parent / "small.toml"


def split_photos(photos):
    """The photos that the bundled models train on, and those that they hold out."""
    return split_by_scene(find_captures(photos), load_recipe("small").data.validation_share)


def lit(photo, seed):
    rng = np.random.default_rng(seed)
    return photograph(scene_from(to_linear(photo), [], rng), LIGHTS["coloured"], rng)


def relit_pairs(captures, count, side):
    source = RelitSource(captures, (side, side), LightMix(even=0), count)
    return [[convert(image, np.uint8) for image in source.whole(n)[:2]] for n in range(count)]


def read_pairs(folder):
    pairs = find_data_set(folder).splits["train"]
    return [(read_image(pair.input), read_image(pair.truth)) for pair in pairs]


def scores(restore, pairs):
    """Mean PSNR, SSIM and colour error."""
    results = ((restore(image), truth) for image, truth in pairs)
    rows = [(min(psnr(*pair), MAX_PSNR), ssim(*pair), colour_error(*pair)) for pair in results]
    return np.nanmean(rows, 0)


def spread(values, digits=2):
    """The mean over seeds, and half of their range."""
    return f"{np.mean(values):.{digits}f} ± {np.ptp(values) / 2:.{digits}f}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
