"""How images are scored. Each field is a flag, and an argument of `candle_cli.score`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import field_validator

from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings, flag

if TYPE_CHECKING:  # The metrics are imported late, so that `--help` is quick.
    from candle_cli.metrics.protocols import Protocol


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
