"""What the readme declares: given by the user, or read from the run's record. Never invented."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from candle_cli.errors import CandleError, name_some
from candle_cli.runtime.progress import Progress
from candle_cli.storage.records import RUN_RECORD, Results
from candle_cli.submission.readme import Readme

TEST_INPUTS_NOTE = (
    "Finetuned on training pairs that were retrieved with the unlabelled test inputs."
)


@dataclass(frozen=True)
class Stated:
    runtime: float | None = None
    on_cpu: bool | None = None
    extra_data: bool | None = None
    description: str = ""


def declare(folder: Path, results: Results, stated: Stated, progress: Progress) -> Readme:
    notes = [TEST_INPUTS_NOTE] if results.provenance.used_test_inputs else []
    description = " ".join([stated.description, *notes])
    record, runtime, on_cpu = results.record, stated.runtime, stated.on_cpu
    if record:
        times = [image.seconds for image in results.images.values()]
        if runtime is None and None not in times:
            runtime = fmean(time or 0 for time in times)
        if on_cpu is None and record.device:
            on_cpu = record.device == "cpu"
    extra_data = results.provenance.extra_data if stated.extra_data is None else stated.extra_data
    if results.provenance.extra_data and not extra_data:
        progress.notice("you stated --no-extra-data, but these weights were trained on extra data")
    if runtime is None or on_cpu is None or extra_data is None:
        flags = {
            "--runtime SECONDS": runtime,
            "--cpu or --gpu": on_cpu,
            "--extra-data or --no-extra-data": extra_data,
        }
        lacking = "; ".join(flag for flag, value in flags.items() if value is None)
        raise CandleError(f"{_why_unknown(folder, results)} give {lacking}")
    return Readme(runtime, on_cpu, extra_data, description)


def _why_unknown(folder: Path, results: Results) -> str:
    if results.record:
        return f"{RUN_RECORD} does not say, so"
    if len(results.runs) > 1:
        return f"{folder} holds the results of {len(results.runs)} runs. Name one of them, or"
    if not results.runs:
        return f"{folder} has no {RUN_RECORD} of results, so"
    strangers = name_some([*results.status.changed, *results.status.added], 3)
    return (
        f"{RUN_RECORD} does not vouch for {strangers or 'every image'}, which may be another "
        "model's. Make the folder again or, if you mean to enter these images,"
    )
