"""What commands share: `--allow`, `--json`, progress, and how their outcome is printed."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from typer import Exit

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say, showing_progress
from candle_cli.cli.flags import set_parameters, with_flags
from candle_cli.doubts import allowing


class Output(NamedTuple):
    document: Any
    """What `--json` prints instead of `lines`."""
    lines: Iterable[str]
    errors: Sequence[str] = ()
    has_failed: bool = False
    """The exit code is 1 if this is set, or if there are errors."""


def command(function: Callable[..., Output | None]) -> Callable[..., None]:
    """Make a command of a function that takes `progress`. Its settings classes become flags.

    It returns None in those processes of a training run that print nothing.
    """
    flagged = with_flags(function)

    def run(*, allow: options.Allow = None, as_json: options.Json = False, **values: Any) -> None:
        with allowing(allow), showing_progress() as progress:
            output = flagged(progress=progress, **values)
        if output is None:
            return
        for error in output.errors:
            say(f"error: {error}")
        if as_json:
            print_json(output.document)
        elif lines := list(output.lines):
            print(*lines, sep="\n")
        if output.errors or output.has_failed:
            raise Exit(1)

    both = {**inspect.signature(flagged).parameters, **inspect.signature(run).parameters}
    del both["progress"], both["values"]
    return set_parameters(run, list(both.values()), like=function)
