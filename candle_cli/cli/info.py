import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any

from typer import Argument

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.doubts import describe
from candle_cli.errors import counted, name_some
from candle_cli.imaging.sizes import format_size
from candle_cli.runtime.progress import Progress, format_table
from candle_cli.training.differences import setting_text

_SHOWN_SETTINGS = 6


@command
def info(
    progress: Progress,
    subject: Annotated[
        str | None,
        Argument(metavar="[WEIGHTS|RECIPE|RUNS|DATA]", help="Without one: devices and weights."),
    ] = None,
    overrides: options.Overrides = None,
    code: options.Code = None,
    cost_size: options.CostSize = options.DEFAULT_COST_SIZE,
) -> Output:
    """Describe a checkpoint, a recipe, a folder of runs, a data set, or this installation."""
    from candle_cli.analysis import inventory

    if not subject:
        found = inventory.describe_installation()
        return Output(found, _installation_lines(found))
    found = inventory.describe(subject, overrides or (), code or (), cost_size, progress)
    if "runs" in found:
        return Output(found, _run_lines(found["runs"]))
    return Output(found, _data_lines(found) if "splits" in found else _model_lines(found))


def _run_lines(runs: list[dict[str, Any]]) -> Iterator[str]:
    keys = list(runs[0]["settings"])
    shown, rows = keys[:_SHOWN_SETTINGS], []
    for run in runs:
        state, best = run["state"], run["best"]
        if state == "unfinished" and run["saved_at"]:
            state += (
                f", saved {timedelta(seconds=max(0, round(time.time() - run['saved_at'])))} ago"
            )
        score = f"{best['metric']} {best['value']:.3f}" if best else "-"
        steps = "-" if run["steps"] is None else f"{run['steps']:,}"
        rows.append(
            [run["run"], state, steps, score, *(setting_text(run["settings"][k]) for k in shown)]
        )
    yield from format_table(["run", "state", "steps", "best validation", *shown], rows)
    if rest := keys[_SHOWN_SETTINGS:]:
        yield f"They also differ in {name_some(rest)}. --json lists every value."
    yield from (run["error"] for run in runs if "error" in run)


def _data_lines(found: dict[str, Any]) -> Iterator[str]:
    kinds = [kind for kind in ("prepared", "synthetic") if found[kind]]
    yield f"{found['data']}: {' '.join(['a', *kinds])} data set"
    splits = found["splits"]
    counts = ["pairs", "scenes"]
    counts += [k for k in ("depth_maps", "normal_maps") if any(s[k] for s in splits.values())]
    yield from format_table(
        ["split", *(key.replace("_", " ") for key in counts), "sizes"],
        [
            [name, *(str(split[key]) for key in counts), name_some(split["sizes"], 2)]
            for name, split in splits.items()
        ],
    )
    yield from ("Paired {input} with {gt}".format(**split["example"]) for split in splits.values())
    if count := found["test_overlap"]:
        yield f"The training data has the ground truth of {counted(count, 'test pair')}"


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
    if (tta := found["model"]["tta"]) != "none":
        yield f"By default it runs with --tta {tta}. The costs below are for one pass."
    parts = {f"  {name}": part for name, part in found["parts"].items()}
    rows = {"backbone": found, **parts, "refiner": found["refiner"]}
    for part in filter(None, [found["encoder"], found["depth_model"]]):
        rows[f"{part['name']} (frozen)"] = part
    yield from format_table(
        ("", "parameters", f"GMACs at {format_size(found['size'])}"),
        [
            (name, _format(part["parameters"], ","), _format(part["gmacs"], ".3f"))
            for name, part in (rows | {"total": found["total"]}).items()
            if part
        ],
    )
    yield f"{found['trained']:,} parameters are trainable"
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


def _format(number: float | None, style: str) -> str:
    return "not known" if number is None else format(number, style)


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
