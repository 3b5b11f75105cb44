"""`candle analyze`, from folders to figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.analysis.consistency import FeatureMaps, measure
from candle_cli.analysis.figures import draw_consistency, draw_features
from candle_cli.data.matching import match_truths, only, scenes_of
from candle_cli.data.pictures import folder_pictures
from candle_cli.encoders import pretrained
from candle_cli.errors import CandleError, first_line
from candle_cli.runtime.devices import choose_device
from candle_cli.runtime.files import make_output_folder, to_json, write_text
from candle_cli.runtime.progress import SILENT, Progress

DEFAULT_ENCODERS = (
    pretrained.DINOV3_LARGE,
    pretrained.DINOV2_SMALL,
    pretrained.CLIP,
    pretrained.RESNET,
)
SHOWN_PAIRS = 3


def _evenly(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def analyze(
    inputs: Path,
    truth: Path,
    output: Path,
    encoders: Sequence[str] = (),
    *,
    side: int = 448,
    max_pairs: int = 100,
    device: str = "auto",
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """An encoder is `NAME` or `NAME=FILE`. A default one that cannot be had is left out."""
    pictures = only("input", folder_pictures(inputs))
    truths = match_truths(pictures, truth, partial=True, noun="input")
    all_scenes, chosen = scenes_of(pictures, truths), _evenly(len(pictures), max_pairs)
    pairs, scenes = [(pictures[i], truths[i]) for i in chosen], [all_scenes[i] for i in chosen]
    make_output_folder(output, apart_from=[inputs, truth])

    files, unavailable = {}, {}
    for name, _, file in (encoder.partition("=") for encoder in encoders or DEFAULT_ENCODERS):
        try:
            files[name] = pretrained.find_weights(name, Path(file) if file else None)
        except CandleError as error:
            if encoders:
                raise
            unavailable[name] = first_line(error)
            progress.notice(f"left out: {unavailable[name]}")
    if not files:
        raise CandleError("no encoder could be loaded; name a local one with --encoder NAME=FILE")

    shown = _evenly(len(pairs), SHOWN_PAIRS)
    results = {
        name: measure(
            FeatureMaps(name, file, side, choose_device(device)), pairs, scenes, shown, progress
        )
        for name, file in files.items()
    }
    draw_features(
        output / "features.png", [[picture.read() for picture in pairs[i]] for i in shown], results
    )
    draw_consistency(output / "consistency.png", results)
    document = {
        "count": len(pairs),
        "encoders": {name: result.document() for name, result in results.items()},
        "unavailable": unavailable,
    }
    write_text(output / "analysis.json", to_json(document) + "\n")
    return document
