"""`candle infer` with the bundled model on a folder of 24 MP images, compared with file I/O."""

import json
from pathlib import Path

import cv2
from harness import best_time, parser, repeat_file, report, run_candle, scratch

from candle_cli.imaging.arrays import resize, size_of
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.imaging.sizes import scaled_size
from candle_cli.imaging.writing import write_image

FEW, MANY = 2, 12


def file_seconds(photo):
    cv2.setNumThreads(0)
    return best_time(lambda: cv2.imencode(".png", cv2.imread(photo)))


def guided(photo):
    few, many = (
        run_candle(f"infer {repeat_file(photo, f'in{count}', count)} -o out{count} --mode guided")
        for count in (FEW, MANY)
    )
    further, files = (many.seconds - few.seconds) / (MANY - FEW), file_seconds(photo)
    return {
        "each_further_photo_seconds": further,
        "decode_and_encode_seconds": files,
        "ratio": further / files,
        f"gigabytes_for_{FEW}": few.gigabytes,
        f"gigabytes_for_{MANY}": many.gigabytes,
    }


def computing(photo, mode):
    cost = run_candle(f"infer -o out --overwrite --json --mode {mode}", photo)
    return {"seconds": json.loads(cost.out)["seconds_per_image"], "gigabytes": cost.gigabytes}


def scaling(photo):
    image, figures = read_image(photo), {}
    for megapixels in (2.4, 24, 240):
        scale = (megapixels * 3e6 / image.size) ** 0.5
        write_image(Path("sized.jpg"), resize(image, scaled_size(size_of(image), scale)))
        figures[f"{megapixels} MP"] = computing("sized.jpg", "guided")
    return figures


if __name__ == "__main__":
    chosen = parser(__doc__, "photos").parse_args()
    figures = {"help_seconds": min(run_candle("--help").seconds for _ in range(5))}
    for path in find_images(chosen.photos):
        with scratch():
            figures[path.name] = {"guided": guided(path), "tiled": computing(path, "tiled")}
    with scratch():
        figures["guided, file I/O aside"] = scaling(path)
    report(figures, chosen.json)
