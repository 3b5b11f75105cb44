"""The HTML page of `candle evaluate --report`."""

from pathlib import Path

from candle_cli.reports.viewer import Column, Version, Viewer
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring import ranking_report
from candle_cli.scoring.comparison import Ranking
from candle_cli.scoring.page import score_captions


def write_ranking_page(path: Path, ranking: Ranking, progress: Progress = SILENT) -> None:
    """The viewer shows the inputs, the ground truth, and the candidates that are folders."""
    metrics = [metric for metric in ranking.metrics if metric.per_image]
    versions = {"inputs": Version("Input", ranking.split.inputs)}
    captions = {"inputs": score_captions(metrics, ranking.inputs)}
    scored = []
    for row in ranking.rows:
        keys = []
        for seed in row.candidates:
            if seed.images:
                keys.append(key := f"folder{len(versions)}")
                label = f"{seed.name} ({seed.location})" if row.candidates[1:] else seed.name
                versions[key] = Version(label, seed.images)
                captions[key] = score_captions(metrics, seed.measured.scores)
        scored.append((row.variant.title, row.variant.images, keys[0] if keys else "gt"))
    versions["gt"] = Version("Ground truth", ranking.split.gts)
    scored.append(("Input", ranking.inputs.images, "inputs"))
    columns = [
        Column(metric.title, title, [metric.show(value) for value in images[metric.name]], key)
        for metric in metrics[:1]
        for title, images, key in scored
    ]
    viewer = Viewer(path, [pair.name for pair in ranking.split.pairs], versions, progress=progress)
    viewer.write(
        "ranking.html",
        captions,
        ranking=ranking,
        heading=ranking_report.heading(ranking),
        verdicts=ranking_report.verdicts(ranking),
        scores=ranking_report.scores_table(ranking),
        lead=ranking_report.lead_table(ranking),
        recipes=ranking_report.recipes_table(ranking),
        columns=columns,
        opened=list(versions)[1],  # The best folder or, if there is none, the ground truth.
    )
