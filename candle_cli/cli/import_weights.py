import ast
import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from candle_cli.checkpoints.import_options import ImportOptions
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.console import say_loading
from candle_cli.errors import counted
from candle_cli.imaging.sizes import format_size
from candle_cli.runtime.progress import Progress


@command
def import_weights(
    progress: Progress,
    weights: Annotated[Path, Argument(help="Their file: .pth, .pt, .ckpt, .pkl or .safetensors.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")
    ],
    described: ImportOptions,
    arguments: Annotated[
        list[str] | None,
        Option("--arg", metavar="KEY=VALUE", help="An argument of the class. May be repeated."),
    ] = None,
    device: options.Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
) -> Output:
    """Turn another project's weights into a checkpoint."""
    args = dict(map(_parse_argument, arguments or ()))
    if args and not described.network:
        raise BadParameter("--arg is for a network's class; name it", param_hint="--network")
    say_loading("the network")
    from candle_cli.checkpoints import importing

    checkpoint = importing.import_weights(
        weights, output, described, args, device=device, overwrite=overwrite, progress=progress
    )

    model = checkpoint.config.document()
    found = model["network"]
    summary = {
        "output": str(output),
        "network": found.get("architecture", found["kind"]),
        "args": found.get("args", {}),
        "tensors": len(checkpoint.weights),
        "output_index": found.get("output_index"),
        "size_multiple": found.get("size_multiple"),
        "working_size": model["working_size"],
        "code": list(checkpoint.code),
        "files": list(found.get("files", ())),
    }
    size = checkpoint.config.resize_to
    parts = [f"{counted(len(checkpoint.weights), 'tensor')} of {summary['network']}"]
    parts += [f"working size {format_size(size) if size else 'native'}"]
    parts += [f"size multiple {summary['size_multiple']}"] if summary["size_multiple"] else []
    flags = ["--weights", str(output), *(word for c in checkpoint.code for word in ("--code", c))]
    flags += ["--maps", "NORMALS"] if checkpoint.geometry == "normals" else []
    example = f"candle infer INPUTS -o results {shlex.join(flags)}"
    return Output(summary, [f"Wrote {output}: {', '.join(parts)}", "To run it:", example])


def _parse_argument(text: str) -> tuple[str, Any]:
    """Read the value as Python, or as JSON. Anything else is a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key.isidentifier():
        raise BadParameter(f"write {text} as KEY=VALUE", param_hint="--arg")
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError):
            return key, json.loads(json.dumps(parse(value)))  # A checkpoint stores JSON.
    return key, value
