"""What the experiments share: pairs in memory, their scores, and Markdown tables."""

import numpy as np

from candle_cli.data.dataset import find_data_set
from candle_cli.imaging.color import to_linear
from candle_cli.imaging.io import read_image
from candle_cli.metrics.fidelity import MAX_PSNR, colour_error, psnr, ssim
from candle_cli.synthetic.scenes import photograph, scene_from
from candle_cli.synthetic.synth import LIGHTS


def lit(photo, seed):
    rng = np.random.default_rng(seed)
    return photograph(scene_from(to_linear(photo), [], rng), LIGHTS["coloured"], rng)


def miniature_pairs(track):
    """The first lighting of each scene outside the validation split."""
    splits = find_data_set(track).splits
    firsts = [pair for pair in splits["train"] + splits["test"] if pair.input.stem.endswith("_0")]
    return [(read_image(pair.input), read_image(pair.gt)) for pair in firsts]


def read_pairs(folder):
    pairs = find_data_set(folder).splits["train"]
    return [(read_image(pair.input), read_image(pair.gt)) for pair in pairs]


def scores(restore, pairs):
    """Mean PSNR, SSIM and colour error."""
    results = ((restore(image), gt) for image, gt in pairs)
    rows = [(min(psnr(*pair), MAX_PSNR), ssim(*pair), colour_error(*pair)) for pair in results]
    return np.nanmean(rows, 0)


def cell(row):
    return "{:.2f}, {:.3f}, {:.2f}°".format(*row)


def spread(values, digits=2):
    """The mean over seeds, and half of their range."""
    return f"{np.mean(values):.{digits}f} ± {np.ptp(values) / 2:.{digits}f}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
