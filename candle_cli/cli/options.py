"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from candle_cli.imaging.sizes import COST_SIZE, Size, parse_size


def _check_device(name: str) -> str:
    kind, _, index = name.partition(":")
    if name not in ("auto", "cpu", "cuda", "mps") and not (kind == "cuda" and index.isdigit()):
        raise BadParameter("choose auto, cpu, cuda, cuda:N or mps")
    return name


def _parse_size(text: str) -> Size:
    try:
        return parse_size(text, max_side=8192)
    except ValueError as error:
        raise BadParameter(str(error)) from error


OutputFolder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]
Allow = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Go on although the named check fails. May be repeated."),
]
Compiled = Annotated[
    bool, Option("--compile", help="Use torch.compile: slow to start, and needs a compiler.")
]
Device = Annotated[
    str, Option(metavar="NAME", callback=_check_device, help="auto, cpu, cuda, cuda:N or mps.")
]
Devices = Annotated[int, Option(min=1, metavar="N", help="GPUs to use, or workers on a CPU.")]
Weights = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE",
        help="A checkpoint, a run's folder, a bundled model's name, or hf://OWNER/REPO/FILE.",
        show_default="candle-small",
    ),
]
Code = Annotated[
    list[str] | None,
    Option(metavar="FILE.py|DIR", help="Your code's file, folder or module. May be repeated."),
]
Maps = Annotated[
    Path | None,
    Option(
        metavar="DIR", help="Depth or normal maps named like the inputs, if the model takes them."
    ),
]
MetricWeights = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        envvar="CANDLE_METRIC_WEIGHTS",
        help="A folder with alexnet and inception weights, instead of downloads.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a recipe setting. May be repeated."),
]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Write a web page that shows inputs and results.")
]
DEFAULT_COST_SIZE = "x".join(map(str, COST_SIZE))
CostSize = Annotated[
    Any,
    Option(metavar="WxH", parser=_parse_size, help="The image size at which to count GMACs."),
]
ChallengeInputs = Annotated[
    Path | None,
    Option(metavar="DIR", help="The challenge's inputs, to check names, count and sizes."),
]
