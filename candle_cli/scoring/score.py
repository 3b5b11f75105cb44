"""`candle score`: score a folder of results, and compare it with the inputs and with other runs."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from candle_cli.data.matching import match_versions, scenes_of
from candle_cli.errors import counted
from candle_cli.reports.pages import claim_page
from candle_cli.results import ResultSet
from candle_cli.runtime.progress import Progress
from candle_cli.scoring.comparison import Comparison, Row
from candle_cli.scoring.leaderboard import placing
from candle_cli.scoring.measure import compare
from candle_cli.scoring.named_paths import parse_named_path, with_short_names
from candle_cli.scoring.page import write_comparison_page
from candle_cli.scoring.scorer import Scorer
from candle_cli.scoring.settings import ScoreOptions
from candle_cli.scoring.sources import ScoredImages, Source
from candle_cli.storage.files import write_csv
from candle_cli.storage.output_file import OutputFile


def score_folders(
    prediction: str | Path, gt: Path, scorer: Scorer, options: ScoreOptions, progress: Progress
) -> Comparison:
    """Pair the images by name, score them, and write the CSV file and the report if asked."""
    inputs, partial, overwrite = options.inputs, options.partial, options.overwrite
    given = with_short_names([parse_named_path(each) for each in (prediction, *options.against)])
    csv_file = OutputFile.claim(options.csv, "score", overwrite=overwrite) if options.csv else None
    page = claim_page(options.report, overwrite=overwrite) if options.report else None

    opened = [ResultSet.open(each.path, progress, partial=partial) for each in given]
    ours = opened[0].images
    gts = opened[0].ground_truth(gt, progress, partial=partial, has_inputs=bool(inputs))

    def in_order(other: ResultSet) -> ResultSet:
        images = match_versions(
            ours, other.images, other.location, partial=partial, progress=progress
        )
        return replace(other, images=images)

    opened[1:] = map(in_order, opened[1:])
    unchanged = None
    if inputs:
        files = in_order(ResultSet.open(inputs, progress, role="input", partial=partial)).images
        unchanged = Source.of_inputs(files)
        for results in opened:
            results.check_inputs(results.images, files)
    else:
        for results in opened[1:]:
            results.check_inputs_beside(gt, gts)
    sources = [Source.of_results(*each, each[1].images) for each in zip(given, opened, strict=True)]
    names = [image.name.as_posix() for image in ours]
    images = ScoredImages(names, gts, scenes_of(ours, gts), counted(len(gts), "image"))

    comparison = compare(sources, unchanged, images, scorer, progress)
    if track := options.track:
        comparison = replace(comparison, placing=placing(track, comparison.rows[0].mean))
    if csv_file:
        with csv_file.writing() as path:
            write_csv(path, *_csv_table(comparison))
    if page:
        write_comparison_page(page, comparison, progress)
    for name, reason in scorer.omitted.items():
        progress.notice(f"no {scorer.metrics[name].title}: {reason}")
    return comparison


def score_document(comparison: Comparison) -> dict[str, Any]:
    """The output of `--json`."""

    def scores(row: Row) -> dict[str, Any]:
        images = zip(comparison.images.names, comparison.images.gts, strict=True)
        return {
            **({"name": row.label} if row.source.given.is_labelled else {}),
            **row.document(),
            "images": [
                {"name": name, "gt": gt.name.as_posix()}
                | {metric: values[index] for metric, values in row.images.items()}
                for index, (name, gt) in enumerate(images)
            ],
        }

    document = comparison.document() | scores(comparison.rows[0])
    if comparison.inputs:
        document["inputs"] = scores(comparison.inputs)
    if others := [
        {"location": each.second.locations[0], **scores(each.second), "difference": each.document()}
        for each in comparison.differences
    ]:
        first = {"against": scores(comparison.rows[1]), "difference": others[0]["difference"]}
        document |= first | {"comparisons": others}
    return document | ({"track": comparison.placing} if comparison.placing else {})


def _csv_table(comparison: Comparison) -> tuple[list[str], list[list[Any]]]:
    """A header, and one row for each image."""
    prefixes = ["", "against_", *(f"against{n}_" for n in range(2, len(comparison.runs)))]
    runs = dict(zip(prefixes, comparison.runs, strict=False))
    runs |= {"inputs_": comparison.inputs.seeds[0]} if comparison.inputs else {}
    images = comparison.images
    columns: dict[str, list[Any]] = {"name": images.names}
    for prefix, run in runs.items():
        for metric, values in run.scores.images.items():
            columns[prefix + metric] = ["" if math.isnan(value) else value for value in values]
    columns |= {
        "scene": images.scenes,
        "protocol": [comparison.scorer.protocol.label] * len(images.gts),
        "gt": [gt.name.as_posix() for gt in images.gts],
        "notes": [" ".join(comparison.notes)] * len(images.gts),
    }
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]
