from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.doubts import describe
from candle_cli.imaging.sizes import format_size
from candle_cli.runtime.progress import Progress, format_table


@command
def info(
    progress: Progress,
    subject: Annotated[
        str | None, Argument(metavar="[WEIGHTS|RECIPE]", help="Without one: devices and weights.")
    ] = None,
    overrides: options.Overrides = None,
    code: options.Code = None,
) -> Output:
    """Describe a checkpoint, a recipe, or this installation."""
    from candle_cli.analysis.inventory import describe_installation, describe_model

    if subject:
        found = describe_model(subject, overrides or (), code or (), progress)
        return Output(found, _model_lines(found))
    found = describe_installation()
    return Output(found, _installation_lines(found))


def _installation_lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"candle {found['version']}, torch {found['torch']}"
    yield f"devices: {', '.join(found['devices'])}"
    yield f"recipes: {', '.join(found['recipes'])}"
    yield "weights:"
    for name, path in found["weights"].items():
        yield f"  {name}: {path or 'not on this disk; downloaded on first use'}"


def _model_lines(found: dict[str, Any]) -> Iterator[str]:
    size = found["model"]["working_size"]
    size = size if size == "native" else format_size(size)
    yield f"{found['name']}: {found['architecture']}, working size {size}"
    parts = {f"  {name}": part for name, part in found["parts"].items()}
    rows = {"backbone": found, **parts, "refiner": found["refiner"]}
    if found["encoder"]:
        rows[f"{found['encoder']['name']} (frozen)"] = found["encoder"]
    yield from format_table(
        ("", "parameters", "GMACs at 128×128"),
        [
            (name, f"{part['parameters']:,}", _format_gmacs(part["gmacs"]))
            for name, part in rows.items()
            if part
        ],
    )
    yield from _origin_lines(found["training"])
    if found["training"] and found["training"]["steps"]:
        yield from _training_lines(found["training"])
    yield from describe(found["allowed"])


def _origin_lines(record: dict[str, Any] | None) -> Iterator[str]:
    verb = "downloaded from"
    while record:
        if record["downloaded_from"]:
            yield f"{verb} {record['downloaded_from']}"
        if record["imported_from"]:
            yield f"imported from {record['imported_from']}, which someone else trained"
        record, verb = record["started_from"], "started from"


def _format_gmacs(gmacs: float | None) -> str:
    return "not known" if gmacs is None else f"{gmacs:.3f}"


def _training_lines(record: dict[str, Any]) -> Iterator[str]:
    length = f"{record['steps']:,} steps, {record['samples']:,} samples"
    if record["earlier_samples"]:
        length += f", after {record['earlier_samples']:,} earlier ones"
    yield f"trained on {', '.join(record['data'])}: {length}"
    answers = {True: "yes", False: "no", None: "not known"}
    yield f"extra data: {answers[record['extra_data']]}"
    yield f"test inputs used: {answers[record['used_test_inputs']]}"
    if scores := [f"{name} {value:.3f}" for name, value in record["validation"].items()]:
        yield f"validation: {', '.join(scores)}"
