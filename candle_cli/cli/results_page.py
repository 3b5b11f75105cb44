"""`--report` of `infer` and `ensemble`: each result beside its input."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from candle_cli.runtime.progress import Progress

if TYPE_CHECKING:
    from candle_cli.storage.records import RunRecord


def check_report(report: Path | None) -> None:
    if report:
        from candle_cli.reports.pages import check_page_path

        check_page_path(report)


def write_results_page(
    report: Path | None,
    output: Path,
    record: "RunRecord",
    progress: Progress,
    befores: Mapping[str, Path] | None = None,
) -> None:
    """If given, `befores` replaces the input paths that the record holds."""
    if not (report and record.images):
        return
    from candle_cli.reports.gallery import BeforeAfter, write_gallery

    items = [
        BeforeAfter(
            name, befores[name] if befores else Path(image.input), output / name, image.notes
        )
        for name, image in record.images.items()
    ]
    write_gallery(report, items, record.weights, progress)
