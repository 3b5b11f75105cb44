"""The `candle` command, and the one place where errors become messages."""

import gc
import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from candle_cli.cli.console import say
from candle_cli.cli.failures import explain
from candle_cli.cli.import_weights import import_weights
from candle_cli.runtime.signals import SCHEDULER_SIGNALS
from candle_cli.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Plain help starts faster, and plain usage errors are shorter.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
# Each command is a function, in the module of the same name.
for name in (
    "infer",
    "ensemble",
    "score",
    "evaluate",
    "figure",
    "package_submission",
    "check_submission",
    "release",
    "prepare",
    "train",
    "finetune",
    "average",
    "synth",
    "render",
    "analyze",
    "download",
    "info",
    "demo",
):
    app.command()(getattr(import_module(f"candle_cli.cli.{name}"), name))
app.command("import")(import_weights)  # A function cannot have this name.


def _show_version(asked: bool) -> None:
    if asked:
        print(f"candle {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Turn images lit by coloured or directional lamps into images under even white light.

    Set CANDLE_DEBUG=1 to see the whole traceback of any error.
    """


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    # candle reports a damaged image itself, so the decoders' own warnings are turned off.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    # A user cannot act on warnings about the old ways in which a network calls timm and torch.
    warnings.filterwarnings("ignore", message="Importing from .*timm", category=FutureWarning)
    warnings.filterwarnings("ignore", message="torch.meshgrid: in an upcoming")
    logging.getLogger("timm").setLevel(logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # So that any file name can be printed.
    try:
        app(arguments, prog_name="candle")
    except SystemExit as ending:
        if ending.code == 130:
            say("interrupted; no file was left half-written, and a second run will finish the job")
        return int(ending.code or 0)
    except Exception as error:
        if (message := explain(error)) is None:
            raise  # This is a bug in candle, and its report needs the traceback.
        if os.environ.get("CANDLE_DEBUG", "") not in ("", "0"):
            traceback.print_exception(error)
        say(f"error: {message}")
    return 1


def main() -> None:
    # Put large tensors in huge pages. Otherwise, page faults take a third of the time on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.set_threshold(10_000, 100)  # By default, importing torch runs the collector 1,000 times.
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, signal.default_int_handler)  # Clean up as for Ctrl-C.
    code = run()
    gc.freeze()  # Otherwise, Python searches all of torch's objects for garbage as it exits.
    sys.exit(code)
