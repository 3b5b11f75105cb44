"""`candle score` on a 24 MP pair made from PHOTO, and on many small pairs."""

from pathlib import Path

from harness import best_time, parser, repeat_file, report, run_candle, scratch
from skimage.metrics import structural_similarity

from candle_cli.imaging.images import read_image, resize, write_image


def write_pair(truth):
    prediction = truth // 8 * 7
    write_image(Path("pred.png"), prediction)
    write_image(Path("gt.png"), truth)
    return prediction


def score_copies(count, metrics):
    folders = [repeat_file(f"{side}.png", f"{side}{count}", count) for side in ("pred", "gt")]
    return run_candle(f"score --metrics {metrics}", *folders).document()


if __name__ == "__main__":
    chosen = parser(__doc__, "photo").parse_args()
    image = read_image(chosen.photo)
    with scratch():
        darker = write_pair(image)
        figures = {"psnr,ssim": score_copies(1, "psnr,ssim")}
        options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
        theirs = best_time(lambda: structural_similarity(darker, image, **options), 1)
        figures["scikit_image_ssim_seconds"] = theirs
        figures["speed_up"] = theirs / figures["psnr,ssim"]["seconds"]
        figures["all four, two pairs"] = score_copies(2, "psnr,ssim,lpips,fid")
        write_pair(resize(image, (256, 192)))
        for count in (75, 750):
            figures[f"all four, {count} pairs of 256×192"] = score_copies(
                count, "psnr,ssim,lpips,fid"
            )
    report(figures, chosen.json)
