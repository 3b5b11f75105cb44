"""The commands that made a folder of results, read from its record."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from candle_cli.ensemble.blend import Blend
from candle_cli.errors import CandleError
from candle_cli.release.model import Model, Relocations, find_model
from candle_cli.runtime.progress import Progress
from candle_cli.storage.records import RunRecord


@dataclass(frozen=True)
class Inference:
    """One `candle infer`."""

    name: str
    """Unique in the release, and safe in a path, a script and a diagram."""
    record: RunRecord
    model: Model
    source: "Step | None" = None
    """The step whose results are its inputs, if those are not the photos themselves."""


@dataclass(frozen=True)
class Blending:
    """One `candle ensemble`, without its members of weight 0."""

    name: str
    record: RunRecord
    blend: Blend
    members: tuple["Step", ...]


Step = Inference | Blending


def in_order(step: Step) -> Iterator[Step]:
    """Each step after those that it reads."""
    for earlier in step.members if isinstance(step, Blending) else filter(None, [step.source]):
        yield from in_order(earlier)
    yield step


def inferences(step: Step) -> list[Inference]:
    return [each for each in in_order(step) if isinstance(each, Inference)]


@dataclass
class StepReader:
    relocations: Relocations
    progress: Progress
    _names: set[str] = field(default_factory=set)

    def read(self, record: RunRecord, later: tuple[str, ...] = ()) -> Step:
        """`later` holds the input folders of the steps that read this one."""
        if record.command == "ensemble":
            return self._read_ensemble(record, later)
        model = find_model(record, self.relocations, self.progress)
        folders = [folder for folder in record.inputs if folder not in later]
        earlier = RunRecord.read_in(Path(folders[0])) if len(folders) == 1 else None
        source = self.read(earlier, (*later, *folders)) if earlier else None
        path = model.weights.path
        is_named_by_run = path.stem in ("best", "last", "average")
        stem = f"{path.resolve().parent.name}-{path.stem}" if is_named_by_run else path.stem
        return Inference(self._unique(stem), record, model, source)

    def _read_ensemble(self, record: RunRecord, later: tuple[str, ...]) -> Blending:
        blend = Blend.parse(record.settings.get("blend"), "the record's blend")
        if len(record.members) != len(blend.members):
            raise CandleError(
                f"an earlier version of candle blended {record.weights}, and did not record how "
                "they were run; run ensemble again"
            )
        members, entries = [], []
        for entry, member, is_used in zip(blend.members, record.members, blend.used, strict=True):
            if not is_used:
                continue
            if member is None:
                raise CandleError(
                    f"the member {entry.name} has no record of how it was made, so it cannot be "
                    "remade; make it with candle infer, and run ensemble again"
                )
            members.append(self.read(member, later))
            facts = {"name": members[-1].name, "weights_sha256": None}
            entries.append(entry.model_copy(update=facts))
        blend = blend.model_copy(update={"members": tuple(entries)})
        return Blending(self._unique("blend"), record, blend, tuple(members))

    def _unique(self, wanted: str) -> str:
        base = re.sub(r"[^a-z0-9]+", "-", wanted.lower())[:60].strip("-") or "model"
        numbered = (f"{base}-{number}" for number in range(2, len(self._names) + 3))
        name = next(each for each in (base, *numbered) if each not in self._names)
        self._names.add(name)
        return name
