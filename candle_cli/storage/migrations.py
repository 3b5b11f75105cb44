"""The one module that knows the old formats of stored files.

Format version 1 is what candle 0.1.0 wrote. The functions here take plain dicts and paths, and
spell out the old names, so that they keep working when today's classes and constants change.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from candle_cli.storage.files import find_files
from candle_cli.storage.hashing import content_hash


def migrate_folder_record(document: Any) -> Any:
    """Update a `candle-run.json`. Version 1 wrote one only for results, and stored no hashes."""
    if not isinstance(document, dict) or "command" in document or "weights" not in document:
        return document
    settings, images = document.get("settings"), document.get("images")
    is_blend = isinstance(settings, dict) and "blend" in settings
    return document | {
        "format_version": 1,
        "command": "ensemble" if is_blend else "infer",
        "finished": bool(images) or not is_blend,  # An ensemble listed its images at the end.
        "files": {name: {} for name in images} if isinstance(images, dict) else {},
    }


def migrate_imported_model(model: dict[str, Any]) -> dict[str, Any]:
    """Update the `model` table of weights that version 3 imported, and that nobody trained since.

    It gave three baselines other features, normals or sizes than their authors trained them with.
    """
    if model["network"]["kind"] == "authors-candle":
        model["encoder"]["tokens"], model["network"]["size_multiple"] = "last-normed", 1
    if model["network"]["kind"] == "promptnorm":
        model["network"]["normals_order"] = "zyx"
    if model["network"]["kind"] == "rln2" and model["working_size"] == "native":
        model["working_size"] = [1440, 1080]
    return model


def migrate_run_state(saved: dict[str, Any], folder: Path) -> None:
    """Update, in place, the content of the `state.pt` in `folder`.

    Versions 2 to 4 only added keys. `training.old_runs` finds the pairs, which version 4 stores.
    """
    if saved["format_version"] != 1:
        return
    run, training = saved["run"], _training_record(folder / "last.safetensors")
    run["seconds"] = None
    for stage in run["recipe"]["stages"]:
        # 1 and False were the defaults of version 1. None lets the memory plan choose.
        stage["accumulate"] = stage["accumulate"] if stage["accumulate"] > 1 else None
        stage["checkpoint_activations"] = stage["checkpoint_activations"] or None
    if training:
        run["data_names"] = list(training["data"])
        run["provenance"] = {key: training[key] for key in ("extra_data", "used_test_inputs")}
    if len(run.get("data_names", ())) > 1 and not run.get("starting_scores"):
        # Version 1 validated on all data sets together. Those scores get other names, so that they
        # are not compared with later scores, which are for the first data set alone.
        scores = ("psnr", "ssim", "colour", "count")
        run["history"] = [
            {f"pooled/{key}" if key in scores else key: value for key, value in row.items()}
            for row in run["history"]
        ]


def _training_record(checkpoint: Path) -> dict[str, Any]:
    """The training record in a checkpoint's header. It is empty if there is no such record."""
    with suppress(OSError, SafetensorError, KeyError), safe_open(checkpoint, "numpy") as file:
        return dict(json.loads((file.metadata() or {})["candle"])["training"])
    return {}


# Version 1 did not record most of the files that it wrote. The functions below recognise them, so
# that a command may replace them without --overwrite. Names are relative to the output folder.

_TRAINING_FILES = (
    "state.pt",
    "best.safetensors",
    "last.safetensors",
    "average.safetensors",
    "recipe.json",
    "metrics.csv",
    "curves.png",
    "samples.png",
)
_SPLITS = ("train", "val", "test")


def unrecorded_run_files(folder: Path) -> list[str]:
    """The files of a version 1 run in `folder`, which resuming it replaces."""
    if not (folder / "state.pt").exists():
        return []
    others = (*folder.glob("top/step-*.safetensors"), *folder.glob("neighbours*.*"))
    return [*_TRAINING_FILES, *(path.relative_to(folder).as_posix() for path in others)]


def unrecorded_copies(folder: Path, sources: Iterable[Path]) -> Iterator[str]:
    """The files that version 1 of `prepare` made from `sources`. The manifest must be valid."""
    # It gave each copy the modification time of its source, also where its manifest omits the copy.
    times = {source.stat().st_mtime_ns for source in sources if source.is_file()}
    for split in filter(Path.is_dir, (folder / name for name in _SPLITS)):
        for file in find_files(split, {".bmp", ".npy"}):
            if file.is_file() and not file.is_symlink() and file.stat().st_mtime_ns in times:
                yield file.relative_to(folder).as_posix()
    if (manifest := folder / "candle-data.json").is_file():
        yield manifest.name
        for entries in json.loads(manifest.read_bytes())["splits"].values():
            for role in ("input", "truth", "depth", "normal"):
                names = filter(None, (entry.get(role) for entry in entries))
                yield from (n for n in names if n.split("/")[0] in _SPLITS and "/../" not in n)


def trained_on_of_old_results(record: Mapping[str, Any]) -> set[str]:
    """The training images of results whose record is older than version 3, and lists none.

    They are read from the checkpoints, if those have neither moved nor changed.
    """
    members = filter(None, record["members"])
    found = {origin for member in members for origin in trained_on_of_old_results(member)}
    path = Path(record["weights_path"] or "")
    if path.is_file() and content_hash(path) == record["weights_sha256"]:
        found.update(_training_record(path).get("trained_on", ()))
    return found
