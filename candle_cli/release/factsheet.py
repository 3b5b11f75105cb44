"""The fact sheet. It is filled in from the records, with a TODO where only the team knows."""

import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2

from candle_cli.checkpoints.summary import summarise
from candle_cli.doubts import describe
from candle_cli.encoders.depth import depth_folder
from candle_cli.release.contents import Contents
from candle_cli.release.script import Reproduction
from candle_cli.release.steps import EnsembleStep, InferStep, Step, in_order, infer_steps
from candle_cli.results import ResultSet
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.records import TrainingRecord
from candle_cli.version import __version__

FACT_SHEET = "factsheet.md"
GAP = "**TODO**"

# An underscore inside a word means nothing to Markdown, and is left readable.
_MARKUP = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])")


def fact_sheet_text(
    release: Path, results: ResultSet, last: Step, contents: Contents, checked: Reproduction
) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("candle_cli.release", "."),
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters |= {"listed": _listed, "described": _described}
    steps = list(in_order(last))
    return pages.get_template("factsheet.md.jinja").render(
        last=last,
        record=last.record,
        uses_of_test_inputs=results.uses_of_test_inputs(),
        allowed=describe(results.lineage.with_overridden().allowed),
        arrows=[arrow for step in steps for arrow in _arrows(step)],
        models=[_model_facts(release, step, contents) for step in infer_steps(last)],
        blends=[step for step in steps if isinstance(step, EnsembleStep)],
        downloads=contents.downloads,
        checked=checked,
        outside_files=[Path(file).name for file in checked.outside_files],
        versions={
            "candle": __version__,
            "PyTorch": metadata.version("torch"),
            "Python": platform.python_version(),
        },
    )


def _as_text(value: object) -> str:
    """Escape a value for Markdown. Every value passes through here, and None becomes a TODO."""
    if value is None:
        return GAP
    text = " ".join(str(value).split()).replace("&", "&amp;")
    return _MARKUP.sub(r"\\\g<0>", text.replace("<", "&lt;").replace(">", "&gt;"))


def _listed(table: Mapping[str, Any]) -> str:
    """List the settings that are set. A path is shortened to its file name."""

    def short(value: Any) -> str:
        if isinstance(value, dict):
            return _described(value) if "kind" in value else f"({_listed(value)})"
        return PureWindowsPath(value).name if isinstance(value, str) else str(value)

    used = ((key, value) for key, value in table.items() if value or value is False)
    return ", ".join(f"{short(key)} {short(value)}" for key, value in used)


def _described(part: str | Mapping[str, Any]) -> str:
    """A part's kind, and its arguments in brackets."""
    settings: dict[str, Any] = {"kind": part} if isinstance(part, str) else dict(part)
    kind = PureWindowsPath(settings.pop("kind")).name
    name, listed = settings.pop("architecture", kind), _listed(settings.get("args", settings))
    return f"{name} ({listed})" if listed else name


def _arrows(step: Step) -> list[tuple[str, str]]:
    """The flowchart's arrows into a step. An empty name stands for the input images."""
    if isinstance(step, EnsembleStep):
        return [(member.name, step.name) for member in step.members]
    return [(step.source.name if step.source else "", step.name)]


def _model_facts(release: Path, step: InferStep, contents: Contents) -> dict[str, Any]:
    model, checkpoint = step.model, step.model.checkpoint
    config, depth = checkpoint.config, step.model.depth_model
    size = step.record.settings.get("working_size") or config.working_size
    history = _history(checkpoint.training)
    return {
        "name": step.name,
        "record": step.record,
        "paths": contents.paths[step.name],
        "sha256": file_hash(release / contents.paths[step.name]["weights"]),
        "network": _described(config.network.document()),
        "refiner": config.refiner and _described(config.refiner.document()),
        "downloads": [record.downloaded_from for record in history if record.downloaded_from],
        "is_download": bool(checkpoint.training.downloaded_from),
        "size": summarise(config, checkpoint.weights),
        "depth_model": None if depth and depth_folder(depth) else depth,
        "has_local_depth": bool(depth and depth_folder(depth)),
        "has_maps": model.maps is not None,
        "working_size": size if size == "native" else "×".join(map(str, size)),
        "trainings": [record for record in history if record.recipe],
        "lists_its_inputs": all(record.trained_inputs for record in history),
        "imported_from": next(filter(None, (record.imported_from for record in history)), None),
    }


def _history(training: TrainingRecord) -> list[TrainingRecord]:
    """The records of all that made the weights, oldest first."""
    return [*(_history(training.started_from) if training.started_from else ()), training]
