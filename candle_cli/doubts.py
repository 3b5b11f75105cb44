"""The one rule for doubts: do the right thing, or refuse before doing any work.

Code that finds a reason to doubt its result calls `refuse`. That stops the command, unless the user
has overridden this check with `--allow NAME`. `overridden` then names the check, so that the
command can store it with whatever it writes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from candle_cli.errors import CandleError

CHECKS = {
    "unfinished": "a later run into the folder has not finished",
    "changed-files": "files were changed or added after candle wrote them",
    "incomplete": "some results failed or were removed",
    "low-memory": "a lack of memory changed how some results were made",
    "inputs-as-gt": "some of the ground truth looks like inputs",
    "other-recipes": "runs that count as seeds were trained with different recipes",
    "other-inputs": "the results were made from other inputs",
    "other-members": "the blend was fitted for other members",
    "other-data": "the data is not what the run began with",
    "resized-copies": "prepare's resized copies stood in for the full-size images",
    "misaligned": "some inputs are not aligned with their ground truth",
    "edited-code": "the network's code was edited after training",
    "other-encoder": "the encoder's weights are not those that the network was trained with",
    "unrelated-weights": "the averaged weights come from unrelated runs",
    "trained-on": "the model was trained on images that it is scored on",
    "extra-data": "the zip declares no extra data, although the weights record some",
    "outside-files": "the release reads files outside itself",
}
"""Every check that `--allow` can override, and what a result then suffers from."""

# For each allowed check, whether it has failed.
_allowed: ContextVar[dict[str, bool]] = ContextVar("allowed")


@contextmanager
def allowing(checks: str | Iterable[str] | None) -> Iterator[None]:
    """Override these checks for the duration of one command or Python call."""
    names = [checks] if isinstance(checks, str) else list(checks or ())
    if unknown := [name for name in names if name not in CHECKS]:
        raise CandleError(f"there is no check named {unknown[0]}; choose from {', '.join(CHECKS)}")
    token = _allowed.set(dict.fromkeys(names, False))
    try:
        yield
    finally:
        _allowed.reset(token)


def refuse(check: str, message: str) -> None:
    """Stop, unless `check` is allowed. `message` says what is wrong, and what to run instead."""
    assert check in CHECKS, check
    allowed = _allowed.get({})
    if check not in allowed:
        raise CandleError(f"{message}. To go on regardless, add --allow {check}")
    allowed[check] = True


def is_allowed(check: str) -> bool:
    return check in _allowed.get({})


def describe(checks: Iterable[str]) -> list[str]:
    """A sentence for each overridden check, for the tables and pages that follow from it."""
    return [
        f"Made with --allow {check}: {CHECKS.get(check, 'this check failed')}."
        for check in sorted(set(checks))
    ]


def overridden() -> tuple[str, ...]:
    """The checks that have failed so far, and were allowed."""
    return tuple(sorted(check for check, failed in _allowed.get({}).items() if failed))
