"""`--report` of `infer` and `ensemble`: each result beside its input."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from candle_cli.doubts import describe
from candle_cli.runtime.progress import Progress

if TYPE_CHECKING:
    from candle_cli.storage.records import RunRecord


def check_report(report: Path | None, *, overwrite: bool = False) -> None:
    if report:
        from candle_cli.reports.pages import claim_page

        claim_page(report, overwrite=overwrite)


def write_results_page(
    report: Path | None,
    output: Path,
    record: "RunRecord",
    progress: Progress,
    befores: Mapping[str, Path] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """If given, `befores` replaces the input paths that the record holds."""
    if not (report and record.images):
        return
    from candle_cli.reports.gallery import BeforeAfter, write_gallery
    from candle_cli.reports.pages import claim_page

    items = [
        BeforeAfter(
            name, befores[name] if befores else Path(image.input), output / name, image.notes
        )
        for name, image in record.images.items()
    ]
    page = claim_page(report, overwrite=overwrite)
    write_gallery(page, items, record.weights, progress, describe(record.allowed))
