import ast
import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say_loading, showing_progress
from candle_cli.errors import counted
from candle_cli.imaging.sizes import format_size


def import_weights(
    weights: Annotated[Path, Argument(help="Their file: .pth, .pt, .ckpt, .pkl or .safetensors.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")
    ],
    network: Annotated[
        str | None,
        Option(
            metavar="FILE.py:CLASS|NAME",
            help="The network's class, or ifblend, rln2, promptnorm, sfnet, hinet, mambair or "
            "authors-candle. Not needed for DenseSR, or for a network that spandrel knows.",
        ),
    ] = None,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="Your clone of the network's repository.")
    ] = None,
    arguments: Annotated[
        list[str] | None,
        Option("--arg", metavar="KEY=VALUE", help="An argument of the class. May be repeated."),
    ] = None,
    output_index: Annotated[
        int | None, Option(metavar="N", help="Which of several outputs is the image, from 0.")
    ] = None,
    size_multiple: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Pad images to this multiple. By default, found by trial."),
    ] = None,
    working_size: Annotated[
        str | None,
        Option(
            metavar="WxH|native",
            callback=options.check_working_size,
            help="The size to downscale an image to, for the network.",
            show_default="native",
        ),
    ] = None,
    key: Annotated[
        str | None, Option(metavar="NAME", help="Which network to take, if the file has several.")
    ] = None,
    encoder: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The timm encoder, for a network that takes tokens.",
            show_default="DINOv3-L",
        ),
    ] = None,
    device: options.Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    as_json: options.Json = False,
) -> None:
    """Turn another project's weights into a checkpoint."""
    args = dict(map(_parse_argument, arguments or ()))
    if not network and (root or args or encoder or size_multiple or output_index is not None):
        raise BadParameter("the other flags describe a network; name it", param_hint="--network")
    say_loading("the network")
    from candle_cli.checkpoints import importing

    chosen = importing.ImportOptions(
        network=network,
        root=root,
        args=args,
        output_index=output_index,
        size_multiple=size_multiple,
        working_size=working_size,
        key=key,
        encoder=encoder,
        device=device,
        overwrite=overwrite,
    )
    with showing_progress() as progress:
        checkpoint = importing.import_weights(weights, output, chosen, progress)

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
    if as_json:
        print_json(summary)
        return
    size = checkpoint.config.resize_to
    parts = [f"{counted(len(checkpoint.weights), 'tensor')} of {summary['network']}"]
    parts += [f"working size {format_size(size) if size else 'native'}"]
    parts += [f"size multiple {summary['size_multiple']}"] if summary["size_multiple"] else []
    print(f"Wrote {output}: {', '.join(parts)}")
    flags = ["--weights", str(output), *(word for c in checkpoint.code for word in ("--code", c))]
    flags += ["--maps", "NORMALS"] if checkpoint.geometry == "normals" else []
    print(f"To run it:\ncandle infer INPUTS -o results {shlex.join(flags)}")


def _parse_argument(text: str) -> tuple[str, Any]:
    """Read the value as Python, or as JSON. Anything else is a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key.isidentifier():
        raise BadParameter(f"write {text} as KEY=VALUE", param_hint="--arg")
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError):
            return key, json.loads(json.dumps(parse(value)))  # A checkpoint stores JSON.
    return key, value
