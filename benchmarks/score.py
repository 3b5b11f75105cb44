"""`candle score` on a 24 MP pair made from PHOTO, and on many small pairs."""

from pathlib import Path

import numpy as np
from harness import best_time, parser, report, run_candle, scratch
from skimage.metrics import structural_similarity

from candle_cli.imaging.arrays import resize
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image


def darken(gt):
    return gt // 8 * 7


def score_pairs(image, count, metrics):
    """Every pair differs, since FID computes a repeated image's features only once."""
    with scratch():
        for number in range(count):
            gt = np.roll(image, divmod(number, 100), (0, 1))
            write_image(Path(f"gt/{number}.png"), gt)
            write_image(Path(f"pred/{number}.png"), darken(gt))
        return run_candle(f"score pred gt --metrics {metrics}").document()


if __name__ == "__main__":
    chosen = parser(__doc__, "photo").parse_args()
    image, all_four = read_image(chosen.photo), "psnr,ssim,lpips,fid"
    figures, darker = {"psnr,ssim": score_pairs(image, 1, "psnr,ssim")}, darken(image)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    theirs = best_time(lambda: structural_similarity(darker, image, **options), 1)
    figures["scikit_image_ssim_seconds"] = theirs
    figures["speed_up"] = theirs / figures["psnr,ssim"]["seconds"]
    figures["all four, two pairs"] = score_pairs(image, 2, all_four)
    small = resize(image, (256, 192))
    for count in (75, 750):
        figures[f"all four, {count} pairs of 256×192"] = score_pairs(small, count, all_four)
    report(figures, chosen.json)
