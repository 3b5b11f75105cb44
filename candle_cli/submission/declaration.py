"""What the readme declares: given by the user, or read from the run's record. Never invented."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from candle_cli.data.pictures import Picture
from candle_cli.errors import CandleError, name_some
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.records import RUN_RECORD, RunRecord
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


def declare(
    folder: Path, pictures: Sequence[Picture], stated: Stated, progress: Progress
) -> Readme:
    record = RunRecord.beside(folder)
    used_test_inputs = bool(record and record.used_test_inputs)
    description = " ".join(
        [stated.description, TEST_INPUTS_NOTE] if used_test_inputs else [stated.description]
    )
    names = [picture.name.as_posix() for picture in pictures]
    why = f"{folder} has no {RUN_RECORD}" if record is None else f"{RUN_RECORD} does not say"
    if record and (strangers := [name for name in names if name not in record.images]):
        why, record = f"{RUN_RECORD} does not cover {name_some(strangers, 3)}", None

    runtime, on_cpu, extra_data = stated.runtime, stated.on_cpu, stated.extra_data
    if record:
        times = [record.images[name].seconds for name in names]
        if runtime is None and None not in times:
            runtime = fmean(time or 0 for time in times)
        if on_cpu is None and record.device:
            on_cpu = record.device == "cpu"
        if extra_data is None:
            extra_data = record.extra_data
        elif record.extra_data and not extra_data:
            progress.notice(
                "you stated --no-extra-data, but these weights were trained on extra data"
            )
    if runtime is None or on_cpu is None or extra_data is None:
        flags = {
            "--runtime SECONDS": runtime,
            "--cpu or --gpu": on_cpu,
            "--extra-data or --no-extra-data": extra_data,
        }
        raise CandleError(
            f"{why}, so give {'; '.join(flag for flag, value in flags.items() if value is None)}"
        )
    return Readme(runtime, on_cpu, extra_data, description)
