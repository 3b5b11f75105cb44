"""`candle evaluate`: score checkpoints and folders of results on one split, and rank them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.assets import Assets, is_model_name
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.summary import summarise
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError
from candle_cli.imaging.files import ImageFile, is_zip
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
from candle_cli.scoring.table import TableRow, claim_table, write_table
from candle_cli.scoring.text import heading
from candle_cli.storage.output_file import OutputFile
from candle_cli.storage.records import FolderRecord


def rank_candidates(
    given: Sequence[NamedPath],
    data: Path,
    choices: Sequence[InferenceSettings],
    scorer: Scorer,
    assets: Assets,
    options: EvaluateOptions,
    progress: Progress,
) -> Comparison:
    """Run each checkpoint with each of `choices`, rank, and write the table and the report.

    What cannot be opened is an error. A checkpoint that cannot run is listed as failed.
    """
    overwrite = options.overwrite
    table_file = claim_table(options.table, overwrite=overwrite) if options.table else None
    page = claim_page(options.report, overwrite=overwrite) if options.report else None
    device = choose_device(scorer.device)
    entries = with_short_names(list(dict.fromkeys(map(_with_best_checkpoint, given))))
    opened = {entry: _open(entry, assets, progress) for entry in entries}
    lineages = {
        entry: each.training if isinstance(each, Checkpoint) else each.lineage
        for entry, each in opened.items()
    }
    images = choose_images(data, options.split, lineages, progress)
    inputs = [ImageFile(Path(p.name), p.input, p.input.read_bytes) for p in images.pairs]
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

    scores = ScoreCache(scorer, reuse=not overwrite)
    unchanged = Source.of_inputs(inputs)
    ranking = compare(sources, unchanged, images, scorer, progress, is_ranked=True, cache=scores)

    def is_wanted(file: OutputFile) -> bool:
        if is_kept := ranking.failed and file.path.exists():
            progress.notice(f"kept the earlier {file.path}, because this ranking lacks a row")
        return not is_kept

    if table_file and is_wanted(table_file):
        _write_table(table_file, ranking, assets, progress)
    if page and is_wanted(page):
        write_comparison_page(page, ranking, progress)
    return ranking


def _is_checkpoint(entry: NamedPath) -> bool:
    return is_model_name(entry.location) or not (entry.path.is_dir() or is_zip(entry.path))


def _with_best_checkpoint(entry: NamedPath) -> NamedPath:
    """The folder of a training run stands for its `best.safetensors`."""
    if _is_checkpoint(entry):
        return entry
    best, record = entry.path / "best.safetensors", FolderRecord.read_in(entry.path)
    if not best.is_file():
        is_run = record and record.command in ("train", "finetune")
        if is_run or any(entry.path.glob("*.safetensors")):
            raise CandleError(f"{entry.path} has no {best.name}; name one of its checkpoints")
        return entry
    if record and not record.finished:
        refuse(
            "unfinished",
            f"the run in {entry.path} is unfinished; finish it with --resume or, to rank its best "
            f"weights so far, name {best}",
        )
    return replace(entry, location=str(best))


def _open(entry: NamedPath, assets: Assets, progress: Progress) -> Checkpoint | ResultSet:
    """A checkpoint comes without its weights, so that only one model is in memory at a time."""
    if _is_checkpoint(entry):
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
            "recipe": {key: each.get(source.given.label) for key, each in ranking.recipes.items()},
        }

    lead = next((each for each in ranking.differences if each.gaps), None)
    return ranking.document() | {
        "native": not any(pair.is_copy for pair in ranking.images.pairs),
        "inputs": ranking.inputs and ranking.inputs.mean,
        "rows": [of_row(row) for row in ranking.shown],
        "lead": lead and {"clear": lead.is_clear_lead, "difference": lead.document()},
        "command": ranking.command,
        "failed": [
            {"weights": f"{source.given.location} {source.flags}".rstrip(), "error": error}
            for source, error in ranking.failed
        ],
    }


def _write_table(file: OutputFile, ranking: Comparison, assets: Assets, progress: Progress) -> None:
    @cache
    def cost(location: str) -> list[float | None]:
        """Parameters and GMACs as `candle info` counts them, with the refiner."""
        try:
            checkpoint = open_checkpoint(location, assets)
            with user_code_errors("the network failed"):
                summary = summarise(checkpoint.config, checkpoint.weights)
        except CandleError as error:
            progress.notice(f"the table has no parameters or GMACs for {location}: {error}")
            return [None, None]
        parts = [summary, *filter(None, [summary["refiner"]])]
        columns = ([part[key] for part in parts] for key in ("parameters", "gmacs"))
        return [None if None in column else sum(column) for column in columns]

    rows = [TableRow("Input", [ranking.inputs.mean], is_ranked=False)] if ranking.inputs else []
    for row in ranking.rows:
        parameters, gmacs = cost(row.source.weights) if row.source.weights else (None, None)
        seeds = [seed.scores.mean for seed in row.seeds]
        rows.append(TableRow(row.label, seeds, parameters, gmacs, marks=row.marks))
    caption = f"{heading(ranking)}."
    if any(len(row.seeds) > 1 for row in rows):
        caption += " Scores are the mean ± the standard deviation over seeds."
    if any(row.gmacs is not None for row in rows):
        caption += " GMACs are for one pass over 128×128 pixels. No cost includes a frozen encoder."
    write_table(file, rows, ranking.scorer.computed, caption, ranking.notes)
