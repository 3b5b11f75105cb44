"""Blending three 24 MP members made from PHOTO, beside their decoding and encoding."""

import os
from pathlib import Path

import cv2
import numpy as np
from harness import best_time, parser, report, run_candle, scratch

from candle_cli.ensemble.blend import LEVELS, Blend, MemberWeights
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image

MEMBERS = "abc"


def decode_and_encode():
    images = [cv2.imread(f"{member}/0.png") for member in MEMBERS]
    cv2.imencode(".png", images[0])


def best_of_three(line):
    runs = []
    for _ in range(3):
        before = sum(os.times()[2:4])
        cost = run_candle(line)
        runs.append(cost.document() | {"cpu_seconds": sum(os.times()[2:4]) - before})
    return {key: min(run[key] for run in runs) for key in runs[0]}


if __name__ == "__main__":
    chosen = parser(__doc__, "photo").parse_args()
    image = read_image(chosen.photo)
    with scratch():
        for number, member in enumerate(MEMBERS):
            write_image(Path(member, "0.png"), cv2.add(image, (3 * number,) * 3))
        cv2.setNumThreads(0)
        files = best_time(decode_and_encode)
        fixed = best_of_three("ensemble a b c -o out")
        figures = {
            "decode_and_encode_seconds": files,
            "fixed": fixed | {"ratio": fixed["seconds"] / files},
        }
        # Every weight differs, since a band whose weights are its neighbour's costs less.
        shares = np.random.default_rng(0).uniform(size=(len(MEMBERS), LEVELS + 1)).tolist()
        members = [MemberWeights(name=n, weights=w) for n, w in zip(MEMBERS, shares, strict=True)]
        for name, size in {"by band": None, "by band, fitted at 1024×768": (1024, 768)}.items():
            Blend(members=members, size=size).write(Path("blend.json"))
            cost = best_of_three("ensemble a b c -o out --blend blend.json")
            figures[name] = cost | {"cpu_over_fixed": cost["cpu_seconds"] / fixed["cpu_seconds"]}
    report(figures, chosen.json)
