"""`candle evaluate`: score checkpoints and folders of results on one split, and rank them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from candle_cli.checkpoints.assets import Assets
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.summary import summarise
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.sizes import Size, format_size
from candle_cli.inference.restorer import tta_passes
from candle_cli.inference.settings import InferenceSettings
from candle_cli.reports.pages import claim_page
from candle_cli.results import ResultSet
from candle_cli.runtime.devices import choose_device
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.user_code import user_code_errors
from candle_cli.scoring.cache import ScoreCache
from candle_cli.scoring.checkpoint_source import checkpoint_sources
from candle_cli.scoring.comparison import Comparison, Row
from candle_cli.scoring.measure import compare
from candle_cli.scoring.named_paths import NamedPath, with_short_names
from candle_cli.scoring.page import write_comparison_page
from candle_cli.scoring.scorer import Scorer
from candle_cli.scoring.settings import EvaluateOptions
from candle_cli.scoring.sources import Source
from candle_cli.scoring.split import choose_images
from candle_cli.scoring.statistics import MIN_SCENES
from candle_cli.scoring.table import Cost, TableRow, claim_table, write_table
from candle_cli.scoring.text import heading, interval_notes
from candle_cli.storage.output_file import OutputFile


def rank_candidates(
    given: Sequence[NamedPath],
    data: Path,
    choices: Sequence[InferenceSettings],
    scorer: Scorer,
    assets: Assets,
    options: EvaluateOptions,
    cost_size: Size,
    progress: Progress,
) -> Comparison:
    """Run each checkpoint with each of `choices`, rank, and write the table and the report.

    What cannot be opened is an error. A checkpoint that cannot run is listed as failed.
    """
    overwrite = options.overwrite
    table_file = claim_table(options.table, overwrite=overwrite) if options.table else None
    page = claim_page(options.report, overwrite=overwrite) if options.report else None
    device = choose_device(scorer.device)
    entries = with_short_names(list(dict.fromkeys(each.with_best_of_run() for each in given)))
    opened = {entry: _open(entry, assets, progress) for entry in entries}
    lineages = {
        entry: each.training if isinstance(each, Checkpoint) else each.lineage
        for entry, each in opened.items()
    }
    images = choose_images(data, options.split, lineages, progress)
    inputs = images.inputs
    sources: list[Source] = []
    for entry, each in opened.items():
        if isinstance(each, Checkpoint):
            sources += checkpoint_sources(
                entry, each, choices, images.pairs, inputs, assets, device
            )
        else:
            try:
                files = each.for_inputs(inputs, progress, partial=True)
            except CandleError as error:
                raise CandleError(
                    f"{error}. To score other pairs of {data}, see --split"
                ) from error
            sources.append(Source.of_results(entry, each, files))

    against = _baseline_of(sources, options.against) if options.against else None
    scores, unchanged = ScoreCache(scorer, reuse=not overwrite), Source.of_inputs(inputs)
    with TemporaryDirectory() as scratch:
        pictures = Path(scratch) if page else None
        ranking = compare(
            sources,
            unchanged,
            images,
            scorer,
            progress,
            is_ranked=True,
            cache=scores,
            pictures=pictures,
        )
        baseline = next((row for row in ranking.rows if row.label == against), None)
        ranking = replace(ranking, baseline=baseline)

        def is_wanted(file: OutputFile) -> bool:
            if is_kept := ranking.failed and file.path.exists():
                progress.notice(f"kept the earlier {file.path}, because this ranking lacks a row")
            return not is_kept

        if table_file and is_wanted(table_file):
            _write_table(table_file, ranking, assets, cost_size, progress)
        if page and is_wanted(page):
            write_comparison_page(page, ranking, progress)
    return ranking


def _baseline_of(sources: Sequence[Source], name: str) -> str:
    """The label of the row that `--against` names, by its label or else by one of its paths."""
    labels = dict.fromkeys(each.label for each in sources)
    found = {
        each.label
        for each in sources
        if Path(name) in (Path(each.given.name), each.given.path)
        or Path(name, "best.safetensors") == each.given.path
    }
    if name not in labels and len(found) != 1:
        raise CandleError(
            f"--against {name} must name one row; they are {name_some(map(repr, labels), 12)}"
        )
    return name if name in labels else found.pop()


def _open(entry: NamedPath, assets: Assets, progress: Progress) -> Checkpoint | ResultSet:
    """A checkpoint comes without its weights, so that only one model is in memory at a time."""
    if entry.is_checkpoint:
        return replace(open_checkpoint(entry.location, assets, progress), weights={})
    return ResultSet.open(entry.path, progress, partial=True)


def ranking_document(ranking: Comparison) -> dict[str, Any]:
    """The output of `--json`."""

    def of_row(row: Row) -> dict[str, Any]:
        source = row.source
        return {
            "name": f"{source.given.name} {source.flags}".rstrip(),
            "weights": source.given.location,
            "settings": source.settings,
            **row.document(),
            "rank": ranking.ranks[row],
            "rank_sum": ranking.rank_sums[row],
            "seconds_per_image": row.seconds,
            "difference": (found := ranking.against_baseline(row)) and found.document(),
            "recipe": {key: each.get(source.given.label) for key, each in ranking.recipes.items()},
        }

    lead = ranking.lead if ranking.lead and ranking.lead.gaps else None
    return ranking.document() | {
        "native": not any(pair.is_copy for pair in ranking.images.pairs),
        "inputs": ranking.inputs and ranking.inputs.mean,
        "rows": [of_row(row) for row in ranking.shown],
        "lead": lead and {"clear": lead.is_clear_lead, "difference": lead.document()},
        "against": ranking.baseline and ranking.baseline.label,
        "intervals": interval_notes(ranking),
        "command": ranking.command,
        "failed": [
            {"weights": f"{source.given.location} {source.flags}".rstrip(), "error": error}
            for source, error in ranking.failed
        ],
    }


def _write_table(
    file: OutputFile, ranking: Comparison, assets: Assets, size: Size, progress: Progress
) -> None:
    @cache
    def cost(location: str) -> Cost:
        """The totals of `candle info`."""
        try:
            checkpoint = open_checkpoint(location, assets)
            with user_code_errors("the network failed"):
                summary = summarise(checkpoint.config, checkpoint.weights, size)
        except CandleError as error:
            progress.notice(f"the table has no parameters or GMACs for {location}: {error}")
            return Cost()
        if summary["total"]["parameters"] is None:
            progress.notice(f"the table has no totals for {location}; download its depth model")
        return Cost(trainable=summary["trained"], **summary["total"])

    rows = [TableRow("Input", [ranking.inputs.mean], is_ranked=False)] if ranking.inputs else []
    for row in ranking.rows:
        costs = cost(row.source.weights) if row.source.weights else Cost()
        passes = tta_passes(row.source.tta)
        costs = costs._replace(gmacs=costs.gmacs and costs.gmacs * passes, seconds=row.seconds)
        difference, seeds = ranking.against_baseline(row), [s.scores.mean for s in row.seeds]
        gaps = difference.gaps if difference else {}
        rows.append(TableRow(row.label, seeds, costs, marks=row.marks, gaps=gaps))
    caption, notes = f"{heading(ranking)}.", ranking.notes
    if any(len(row.seeds) > 1 for row in rows):
        caption += " Scores are the mean ± the standard deviation over seeds."
    if any(row.cost.gmacs is not None for row in rows):
        caption += (
            f" GMACs are for {format_size(size)} pixels, and count every pass of test-time "
            "augmentation. They and the parameters include frozen models."
        )
    timed = (seed for row in ranking.rows for seed in row.seeds if seed.seconds is not None)
    if devices := sorted({seed.source.device_name or "an unknown device" for seed in timed}):
        caption += f" Times are for one whole image, on {' or '.join(devices)}."
    if ranking.baseline and ranking.differences:
        interval = ", with its 95% interval" if ranking.scenes >= MIN_SCENES else ""
        first = f"Δ is the difference from {ranking.baseline.label}{interval}."
        notes = [first, *interval_notes(ranking, with_advice=False), *notes]
    write_table(file, rows, ranking.scorer.computed, caption, notes)
