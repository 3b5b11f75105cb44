"""`candle info FOLDER`: describing the training runs below a folder, or a data set."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.checkpoint import read_training_record
from candle_cli.data.dataset import find_data_set
from candle_cli.data.leakage import count_shared
from candle_cli.data.pairs import Pair
from candle_cli.errors import CandleError
from candle_cli.imaging.reading import read_header
from candle_cli.imaging.sizes import format_size
from candle_cli.metrics.lookup import find_metric
from candle_cli.models.parts import without_filled_in
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.settings import read_text
from candle_cli.runtime.user_code import is_reference, split_reference
from candle_cli.storage.records import FolderRecord, TrainingRecord, is_run_folder
from candle_cli.training.differences import recipe_differences


def find_runs(folder: Path) -> list[Path]:
    files = (path for name in ("recipe.json", "best.safetensors") for path in folder.rglob(name))
    places = sorted({file.parent for file in files})
    visible = (p for p in places if not any(n[0] == "." for n in p.relative_to(folder).parts))
    return list(filter(is_run_folder, visible))


def describe_runs(runs: list[Path]) -> dict[str, Any]:
    """A run that cannot be read is listed as damaged, so that it does not hide the others."""
    rows, recipes = [], {}
    for run in runs:
        row: dict[str, Any] = {"run": str(run)}
        try:
            recipes[str(run)], facts = _read_run(run)
        except (CandleError, OSError, ValueError) as error:
            facts = {"state": "damaged", "error": str(error)}
        rows.append(row | dict.fromkeys(("state", "steps", "best", "saved_at")) | facts)
    differing = recipe_differences(recipes) if recipes else {}
    for row in rows:
        row["settings"] = {key: values.get(row["run"]) for key, values in differing.items()}
    return {"runs": rows}


def _read_run(run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's recipe, and how far it has come."""
    files = [run / f"{name}.safetensors" for name in ("best", "last")]
    saved = [(file, read_training_record(file)) for file in files if file.is_file()]
    best, last = (saved[0][1], saved[-1][1]) if saved else (TrainingRecord(), TrainingRecord())
    recipe = last.recipe or json.loads(read_text(run / "recipe.json"))
    record, metric = FolderRecord.read_in(run), recipe.get("best_metric", "psnr")
    name = split_reference(metric)[1] if is_reference(metric) else find_metric(metric).name
    score = best.validation.get(f"own_{name}", best.validation.get(name))
    facts = {
        # A run of format version 1 has no record.
        "state": ("finished" if record.finished else "unfinished") if record else "not known",
        "steps": last.steps,
        "best": None if score is None else {"metric": name, "value": score, "step": best.steps},
        "saved_at": max((file.stat().st_mtime for file, _ in saved), default=None),
    }
    settings = recipe | {"model": without_filled_in(recipe.get("model", {}))}
    if saved:
        settings["trained"] = {"data": list(last.data)}
    return settings, facts


def describe_data(folder: Path, progress: Progress) -> dict[str, Any]:
    data_set = find_data_set(folder, progress)
    splits = data_set.splits
    trained_on = [*splits.get("train", ()), *splits.get("val", ())]
    return {
        "data": str(folder),
        "splits": {name: _describe_split(pairs, progress) for name, pairs in splits.items()},
        "prepared": any(pair.is_copy for pairs in splits.values() for pair in pairs),
        "synthetic": data_set.synthetic,
        "test_overlap": count_shared(trained_on, splits.get("test", ())),
        "orphans": list(map(str, data_set.orphans)),
    }


def _describe_split(pairs: list[Pair], progress: Progress) -> dict[str, Any]:
    tracked = progress.track("reading sizes", pairs, len(pairs))
    sizes = Counter(format_size(read_header(pair.input).size) for pair in tracked)
    return {
        "pairs": len(pairs),
        "scenes": len({pair.scene for pair in pairs}),
        "sizes": dict(sizes.most_common()),
        "depth_maps": sum(bool(pair.depth) for pair in pairs),
        "normal_maps": sum(bool(pair.normal) for pair in pairs),
        "example": {"input": str(pairs[0].input), "gt": str(pairs[0].gt)},
    }
