"""What `score`, `evaluate` and `figure` share: their flags, and the printed comparison."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import BadParameter, Option

from candle_cli.cli.console import print_table
from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings, flag

if TYPE_CHECKING:
    from candle_cli.metrics.protocols import Protocol
    from candle_cli.scoring.comparison import Comparison

_SHOWN_RECIPE_KEYS = 15


class ProtocolFlags(Settings):
    protocol: Literal["ntire", "candle", "rln2", "shadow"] = flag(
        "ntire", "The SSIM window and image size to use."
    )
    luma: bool = flag(False, "Compute PSNR and SSIM on the Y channel.")
    crop_border: int = flag(0, "Crop N pixels from each side.", ge=0)
    gt_mean: bool = flag(False, "Scale each result to its ground truth's mean brightness.")

    def find(self) -> "Protocol":
        from candle_cli.metrics.protocols import find_protocol

        return find_protocol(self.protocol, **self.model_dump(exclude={"protocol"}))


Metrics = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="Any of psnr, ssim, lpips, fid, colour (or color), lab-mae, and your own "
        "FILE.py:NAME. By default, the first four.",
    ),
]
Masks = Annotated[
    Path | None,
    Option(metavar="DIR", help="Shadow masks. Also score the shadow and non-shadow regions."),
]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Write a web page with the scores and images.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a file that you edited, or candle did not write.")
]


def metric_names(text: str | None) -> list[str] | None:
    """The value of `--metrics` as a list. An unknown name is a usage error."""
    from candle_cli.metrics.lookup import split_names

    if text is None:
        return None
    try:
        names = split_names(text)
    except CandleError as error:
        raise BadParameter(str(error), param_hint="--metrics") from error
    if not names:
        raise BadParameter("name at least one, such as psnr", param_hint="--metrics")
    return names


def print_comparison(comparison: "Comparison") -> None:
    from candle_cli.scoring import text

    print(text.heading(comparison))
    print_table(*text.means_table(comparison))
    for note in comparison.notes:
        print(note)
    header, keys = text.recipes_table(comparison)
    if keys:
        print()
        print_table(header, keys[:_SHOWN_RECIPE_KEYS])
        if keys[_SHOWN_RECIPE_KEYS:]:
            print(f"and {len(keys) - _SHOWN_RECIPE_KEYS} more, which --report and --json list")
    differences = [each for each in comparison.differences if each.gaps]
    for difference in differences:
        print(f"\n{difference.first.label} minus {difference.second.label}")
        print_table(*text.difference_table(comparison, difference))
    coverage = dict.fromkeys(text.coverage(comparison, each) for each in differences)
    command = ["To run the best checkpoint:", comparison.command] if comparison.command else []
    if lines := [*text.verdicts(comparison), *coverage, *command]:
        print("", *lines, sep="\n")
