"""Blending three 24 MP members made from PHOTO, beside their decoding and encoding."""

from pathlib import Path

import cv2
from harness import best_time, parser, report, run_candle, scratch

from candle_cli.ensemble.blend import LEVELS, Blend, MemberWeights
from candle_cli.imaging.images import read_image, write_image

MEMBERS = "abc"


def decode_and_encode():
    images = [cv2.imread(f"{member}/0.png") for member in MEMBERS]
    cv2.imencode(".png", images[0])


if __name__ == "__main__":
    chosen = parser(__doc__, "photo").parse_args()
    image = read_image(chosen.photo)
    with scratch():
        for number, member in enumerate(MEMBERS):
            write_image(Path(member, "0.png"), cv2.add(image, (3 * number,) * 3))
        cv2.setNumThreads(0)
        files = best_time(decode_and_encode)
        fixed = min(run_candle("ensemble a b c -o out") for _ in range(3))
        weights = [MemberWeights(name=member, weights=[1] * (LEVELS + 1)) for member in MEMBERS]
        Blend(members=weights).write(Path("blend.json"))
        figures = {
            "decode_and_encode_seconds": files,
            "fixed": fixed.document() | {"ratio": fixed.seconds / files},
            "by band": run_candle("ensemble a b c -o out --blend blend.json").document(),
        }
    report(figures, chosen.json)
