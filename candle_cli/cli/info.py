from typing import Annotated, Any

from typer import Argument

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table
from candle_cli.doubts import allowing, describe
from candle_cli.imaging.sizes import format_size


def info(
    subject: Annotated[
        str | None, Argument(metavar="[WEIGHTS|RECIPE]", help="Without one: devices and weights.")
    ] = None,
    overrides: options.Overrides = None,
    code: options.Code = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Describe a checkpoint, a recipe, or this installation."""
    from candle_cli.analysis.inventory import describe_installation, describe_model

    with allowing(allow):
        found = (
            describe_model(subject, overrides or (), code or ())
            if subject
            else describe_installation()
        )
    if as_json:
        print_json(found)
    elif subject:
        _print_model(found)
    else:
        print(f"candle {found['version']}, torch {found['torch']}")
        print(f"devices: {', '.join(found['devices'])}")
        print(f"recipes: {', '.join(found['recipes'])}")
        print("weights:")
        for name, path in found["weights"].items():
            print(f"  {name}: {path or 'not on this disk; downloaded on first use'}")


def _print_model(found: dict[str, Any]) -> None:
    size = found["model"]["working_size"]
    size = size if size == "native" else format_size(size)
    print(f"{found['name']}: {found['architecture']}, working size {size}")
    parts = {f"  {name}": part for name, part in found["parts"].items()}
    rows = {"backbone": found, **parts, "refiner": found["refiner"]}
    if found["encoder"]:
        rows[f"{found['encoder']['name']} (frozen)"] = found["encoder"]
    print_table(
        ("", "parameters", "GMACs at 128×128"),
        [
            (name, f"{part['parameters']:,}", _format_gmacs(part["gmacs"]))
            for name, part in rows.items()
            if part
        ],
    )
    record = found["training"]
    while record and not record["imported_from"]:
        record = record["started_from"]
    if record:
        print(f"imported from {record['imported_from']}, which someone else trained")
    if found["training"] and found["training"]["steps"]:
        _print_training(found["training"])
    for sentence in describe(found["allowed"]):
        print(sentence)


def _format_gmacs(gmacs: float | None) -> str:
    return "not known" if gmacs is None else f"{gmacs:.3f}"


def _print_training(record: dict[str, Any]) -> None:
    length = f"{record['steps']:,} steps, {record['samples']:,} samples"
    if record["earlier_samples"]:
        length += f", after {record['earlier_samples']:,} earlier ones"
    print(f"trained on {', '.join(record['data'])}: {length}")
    answers = {True: "yes", False: "no", None: "not known"}
    print(f"extra data: {answers[record['extra_data']]}")
    print(f"test inputs used: {answers[record['used_test_inputs']]}")
    if scores := [f"{name} {value:.3f}" for name, value in record["validation"].items()]:
        print(f"validation: {', '.join(scores)}")
