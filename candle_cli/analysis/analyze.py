"""`candle analyze`: measure how much lighting changes each encoder's features, and plot it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.analysis.consistency import SampledLayers, measure_consistency
from candle_cli.analysis.figures import draw_consistency, draw_features
from candle_cli.analysis.settings import AnalyzeOptions
from candle_cli.data.matching import scenes_of
from candle_cli.doubts import overridden
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.errors import CandleError, first_line
from candle_cli.results import ResultSet
from candle_cli.runtime.devices import choose_device
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import to_json, write_text
from candle_cli.storage.output_folder import lock_folder

DEFAULT_ENCODERS = (
    pretrained.DINOV3_LARGE,
    pretrained.DINOV2_SMALL,
    pretrained.CLIP,
    pretrained.RESNET,
)
SHOWN_PAIRS = 3
OUTPUTS = ("features.png", "consistency.png", "analysis.json")


def _evenly_spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def analyze_encoders(
    inputs: Path, gt: Path, output: Path, options: AnalyzeOptions, device: str, progress: Progress
) -> dict[str, Any]:
    """An encoder is `NAME`, `NAME=FILE` or a folder. Unavailable default encoders are skipped."""
    side, max_pairs, overwrite = options.size, options.max_pairs, options.overwrite
    opened = ResultSet.open(inputs, progress, role="input", partial=True)
    images, gts = opened.images, opened.ground_truth(gt, progress, partial=True, has_inputs=True)
    all_scenes, chosen = scenes_of(images, gts), _evenly_spaced(len(images), max_pairs)
    pairs, scenes = [(images[i], gts[i]) for i in chosen], [all_scenes[i] for i in chosen]

    with lock_folder(
        output, "analyze", [inputs, gt], overwrite=overwrite, progress=progress
    ) as folder:
        files, unavailable = _find_encoders(options.encoder, progress)
        torch_device, shown = choose_device(device), _evenly_spaced(len(pairs), SHOWN_PAIRS)
        folder.begin({"encoders": list(files), "size": side, "max_pairs": max_pairs}, OUTPUTS)
        results = {
            name: measure_consistency(
                SampledLayers(name, file, side, torch_device), pairs, scenes, shown, progress
            )
            for name, file in files.items()
        }
        document = {
            "count": len(pairs),
            "encoders": {name: result.document() for name, result in results.items()},
            "unavailable": unavailable,
            "allowed": sorted({*overridden(), *opened.lineage.allowed}),
        }
        with folder.writing("features.png") as path:
            draw_features(path, [[image.read() for image in pairs[i]] for i in shown], results)
        with folder.writing("consistency.png") as path:
            draw_consistency(path, results)
        with folder.writing("analysis.json") as path:
            write_text(path, to_json(document) + "\n")
        folder.finish()
    return document


def _find_encoders(
    encoders: Sequence[str], progress: Progress
) -> tuple[dict[str, Path], dict[str, str]]:
    """The weights file of each available encoder, and the error of each unavailable one."""
    files, unavailable = {}, {}
    for given, _, file in (encoder.partition("=") for encoder in encoders or DEFAULT_ENCODERS):
        config = EncoderConfig.parse({"name": given, "file": file or None}, "the encoder")
        if config.name in files:
            raise CandleError(f"{config.name} is named twice; analyze each in a folder of its own")
        try:
            files[config.name] = pretrained.find_encoder_weights(config.name, config.file)
        except CandleError as error:
            if encoders:
                raise
            unavailable[config.name] = first_line(error)
            progress.notice(f"left out: {unavailable[config.name]}")
    if not files:
        raise CandleError("no encoder could be loaded; name a local one with --encoder NAME=FILE")
    return files, unavailable
