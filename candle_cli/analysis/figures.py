"""Draws features.png and consistency.png, after Figures 1 and 2 of the CANDLE paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from candle_cli.analysis.consistency import Consistency
from candle_cli.imaging.arrays import Image, resize
from candle_cli.imaging.sheets import contact_sheet, heat_map
from candle_cli.imaging.writing import write_image
from candle_cli.reports.plots import as_png, literal, new_figure
from candle_cli.storage.files import write_bytes

_SIDE = 224
_HEADINGS = (
    "input",
    "ground truth",
    "PCA of the input",
    "PCA of the ground truth",
    "similarity, 0 (dark) to 1",
)


def _short_name(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]


def draw_features(
    path: Path, pairs: Sequence[Sequence[Image]], results: Mapping[str, Consistency]
) -> None:
    rows, captions = [], []
    for number, pair in enumerate(pairs):
        for name, result in results.items():
            example = result.examples[number]
            maps = (example.input_pca, example.gt_pca, heat_map(example.similarity))
            patches = [
                cv2.resize(image, (_SIDE, _SIDE), interpolation=cv2.INTER_NEAREST) for image in maps
            ]
            rows.append([*(resize(image, (_SIDE, _SIDE)) for image in pair), *patches])
            captions.append(
                ["", "", _short_name(name), "", f"mean {example.similarity.mean():.3f}"]
            )
    write_image(path, contact_sheet(rows, _HEADINGS, captions, _SIDE))


def draw_consistency(path: Path, results: Mapping[str, Consistency]) -> None:
    figure, (bars, *lines) = new_figure(3, 3.8)
    names, places = [literal(_short_name(name)) for name in results], np.arange(len(results))
    kinds = {
        "mean": ("mean", "0.2"),
        "worst": ("worst 10%", "0.5"),
        "unrelated": ("unrelated scenes", "0.8"),
    }
    for offset, (key, (label, shade)) in enumerate(kinds.items(), -1):
        heights = [result.layers[-1][key] for result in results.values()]
        bars.bar(places + 0.27 * offset, heights, 0.27, label=label, color=shade)
    bars.set_xticks(places, names, rotation=10 * (len(names) > 2))
    bars.set(title="Last layer", ylabel="cosine similarity", ylim=(0, 1.15))
    bars.legend(frameon=False, ncols=3, fontsize=8, loc="upper center")
    for axis, key, title in zip(
        lines, ("mean", "worst"), ("Mean (dotted: unrelated scenes)", "Worst 10%"), strict=True
    ):
        for name, result in zip(names, results.values(), strict=True):
            depths = [layer["layer"] / result.layers[-1]["layer"] for layer in result.layers]
            (line,) = axis.plot(depths, [layer[key] for layer in result.layers], "o-", label=name)
            if key == "mean":
                control = [layer["unrelated"] for layer in result.layers]
                axis.plot(depths, control, ":", color=line.get_color())
        axis.set(title=title, xlabel="fraction of the network's depth", ylim=(0, 1.02))
    lines[1].legend(frameon=False)
    write_bytes(path, as_png(figure))
