"""The flags of `score`, `evaluate` and `figure`. `candle_cli.score` takes those of `score`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings, flag

if TYPE_CHECKING:  # The metrics are imported late, so that `--help` is quick.
    from candle_cli.metrics.protocols import Protocol

_OVERWRITE = "Replace a file that you edited, or candle did not write."


class ProtocolSettings(Settings):
    protocol: Literal["ntire", "candle", "rln2", "shadow"] = flag(
        "ntire", "The SSIM window and image size to use."
    )
    luma: bool = flag(False, "Compute PSNR and SSIM on the Y channel.")
    crop_border: int = flag(0, "Crop N pixels from each side.", ge=0)
    gt_mean: bool = flag(False, "Scale each result to its ground truth's mean brightness.")

    def find_protocol(self) -> "Protocol":
        from candle_cli.metrics.protocols import PROTOCOLS

        options = self.model_dump(include=ProtocolSettings.model_fields.keys() - {"protocol"})
        return replace(PROTOCOLS[self.protocol], **options)


class ScoringSettings(ProtocolSettings):
    metrics: str | None = flag(
        None,
        "Any of psnr, ssim, lpips, fid, colour (or color), lab-mae, and your own FILE.py:NAME. "
        "By default, the first four.",
        metavar="LIST",
    )
    masks: Path | None = flag(
        None, "Shadow masks. Also score the shadow and non-shadow regions.", metavar="DIR"
    )
    report: Path | None = flag(None, "Write the scores as a web page.", metavar="FILE.html")

    @field_validator("metrics")
    @classmethod
    def _check_names(cls, text: str | None) -> str | None:
        from candle_cli.metrics.lookup import split_names

        try:
            if text is not None and not split_names(text):
                raise ValueError("name at least one, such as psnr")
        except CandleError as error:
            raise ValueError(str(error)) from error
        return text


class ScoreOptions(ScoringSettings):
    inputs: Path | None = flag(None, "Also score the unchanged inputs.", metavar="DIR")
    against: tuple[str | Path, ...] = flag(
        (), "Compare with another run. Runs with one NAME are seeds.", metavar="[NAME=]PRED2"
    )
    track: Literal["color", "colour", "white"] | None = flag(
        None, "Place the scores on a 2026 leaderboard."
    )
    partial: bool = flag(False, "Score the results that exist, although some are missing.")
    csv: Path | None = flag(None, "Write a CSV file with one row for each image.", metavar="FILE")
    overwrite: bool = flag(False, _OVERWRITE)


class EvaluateOptions(ScoringSettings):
    split: Literal["val", "test", "all"] = flag(
        "val", "The split to score. val is the one that training uses."
    )
    against: str | None = flag(
        None, "The baseline's row. Every other row gets its difference from it.", metavar="NAME"
    )
    table: Path | None = flag(None, "Write a paper's table: .tex, .md or .csv.", metavar="FILE")
    overwrite: bool = flag(False, "Ignore cached scores, and replace an edited table or page.")


class FigureOptions(ProtocolSettings):
    inputs: Path | None = flag(None, "The input images.", metavar="DIR")
    data: Path | None = flag(
        None, "Instead of --inputs and --gt: the pairs that evaluate scores.", metavar="DIR"
    )
    split: Literal["val", "test", "all"] = flag("val", "The split of --data.")
    gt: Path | None = flag(None, "The ground truth. It adds a column, and PSNR.", metavar="DIR")
    image: tuple[str, ...] = flag(
        (), "An input to show. By default, the best, median and worst.", metavar="NAME"
    )
    zoom: tuple[str, ...] = flag(
        ("auto",),
        "The crop, in pixels; give one, or one for each --image. By default auto, which is where "
        "the methods differ most.",
        metavar="X,Y,W,H|auto",
    )
    overwrite: bool = flag(False, _OVERWRITE)

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        if bool(self.inputs) == bool(self.data) or (self.data and self.gt):
            raise ValueError(
                "name the images with either --data or --inputs; --gt goes only with --inputs"
            )
        return self

    @field_validator("zoom")
    @classmethod
    def _check_boxes(cls, boxes: tuple[str, ...], earlier: ValidationInfo) -> tuple[str, ...]:
        if len(boxes) not in (1, len(earlier.data["image"])):
            raise ValueError("give it once, or once for each --image")
        place, side = " *[0-9]{1,9} *", " *0*[1-9][0-9]{0,8} *"
        for text in boxes:
            if not re.fullmatch(f"auto|{place},{place},{side},{side}", text):
                raise ValueError(
                    f"{text} is not a box; write auto, or the left, top, width and height in "
                    "whole pixels, such as 120,80,300,200"
                )
        return boxes
