"""The fact sheet: what the records know, and marked gaps for what only the team does."""

import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import PureWindowsPath
from typing import Any

import jinja2

from candle_cli.checkpoints.local_files import depth_folder
from candle_cli.checkpoints.summary import summarise
from candle_cli.release.contents import Contents
from candle_cli.release.script import Checked
from candle_cli.release.steps import Blending, Inference, Step, in_order, inferences
from candle_cli.storage.records import TrainingRecord
from candle_cli.version import __version__

FACT_SHEET = "factsheet.md"
GAP = "**TODO**"

# An underscore inside a word means nothing to Markdown, and is left readable.
_MARKUP = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])")


def write_fact_sheet(last: Step, contents: Contents, checked: Checked) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("candle_cli.release", "."),
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters["listed"] = _listed
    steps = list(in_order(last))
    return pages.get_template("factsheet.md.jinja").render(
        last=last,
        record=last.record,
        arrows=[arrow for step in steps for arrow in _arrows(step)],
        models=[_describe(step, contents) for step in inferences(last)],
        blends=[step for step in steps if isinstance(step, Blending)],
        downloads=contents.downloads,
        checked=checked,
        versions={
            "candle": __version__,
            "PyTorch": metadata.version("torch"),
            "Python": platform.python_version(),
        },
    )


def _as_text(value: object) -> str:
    """Every value on the sheet passes through here. One that is not known is a gap."""
    if value is None:
        return GAP
    text = " ".join(str(value).split()).replace("&", "&amp;")
    return _MARKUP.sub(r"\\\g<0>", text.replace("<", "&lt;").replace(">", "&gt;"))


def _listed(table: Mapping[str, Any]) -> str:
    """The settings that are in use. Of a path to the user's code, the name is enough."""

    def short(value: Any) -> str:
        return PureWindowsPath(value).name if isinstance(value, str) else str(value)

    used = ((key, value) for key, value in table.items() if value or value is False)
    return ", ".join(f"{short(key)} {short(value)}" for key, value in used)


def _arrows(step: Step) -> list[tuple[str, str]]:
    if isinstance(step, Blending):
        return [(member.name, step.name) for member in step.members]
    return [(step.source.name if step.source else "", step.name)]


def _describe(step: Inference, contents: Contents) -> dict[str, Any]:
    model, checkpoint = step.model, step.model.weights.checkpoint
    config, depth = checkpoint.config, step.model.depth_model
    network = config.network.document()
    kind = PureWindowsPath(network.pop("kind")).name
    return {
        "name": step.name,
        "record": step.record,
        "paths": contents.paths[step.name],
        "kind": network.pop("architecture", kind),
        "network": network.get("args", network),
        "size": summarise(config, checkpoint.weights),
        "depth_model": None if depth and depth_folder(depth) else depth,
        "has_local_depth": bool(depth and depth_folder(depth)),
        "has_maps": model.maps is not None,
        "working_size": step.record.settings.get("working_size") or config.working_size,
        "trainings": _history(checkpoint.training),
    }


def _history(training: TrainingRecord) -> list[TrainingRecord]:
    """The runs that made the weights, the first one first. Empty for someone else's."""
    earlier = _history(training.started_from) if training.started_from else []
    return [*earlier, training] if training.recipe else earlier
