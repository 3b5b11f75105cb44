"""The commands that made a folder of results, and the exact files that they used.

Both are read from the folder's record. Files that have moved are recognised by their hashes.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from candle_cli.checkpoints.assets import Assets, bundled_models, find_checkpoint
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.local_files import recall_location
from candle_cli.checkpoints.own_code import refuse_edited_code
from candle_cli.encoders import pretrained
from candle_cli.encoders.depth import depth_folder
from candle_cli.encoders.hub import is_hub_address
from candle_cli.ensemble.blend import Blend
from candle_cli.errors import CandleError, name_some
from candle_cli.models.parts import ModelPart, with_own_parts
from candle_cli.runtime.code_roots import folders_for, source_hash
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.user_code import is_file_source
from candle_cli.storage.hashing import content_hash, joined_hashes, text_hash
from candle_cli.storage.records import RunRecord


@dataclass(frozen=True)
class UsedModel:
    """The model that one run of `infer` used."""

    checkpoint: Checkpoint
    maps: Path | None

    @property
    def own_parts(self) -> dict[str, ModelPart]:
        return self.checkpoint.config.own_parts

    @property
    def code_folders(self) -> dict[str, str]:
        """Where the files of each of those parts lie in the release's folder of code."""
        return folders_for({key: part.files for key, part in self.own_parts.items()})

    @property
    def encoder(self) -> str | None:
        config = self.checkpoint.config
        return config.encoder.name if config.uses_encoder else None

    @property
    def depth_model(self) -> str | None:
        """A hub name or a folder. None if the run estimated no depth."""
        config = self.checkpoint.config
        return config.depth.model if config.used_depth and not self.maps else None

    def encoder_files(self, *, downloads: bool) -> Path | None:
        """The encoder's local weights. A downloaded copy counts only if `downloads` is set."""
        file = self.checkpoint.config.encoder.file
        if self.encoder and (file or downloads or pretrained.offline_path(self.encoder).is_file()):
            return pretrained.find_encoder_weights(self.encoder, file)
        return None

    def depth_files(self, *, downloads: bool) -> Path | None:
        """The depth model's local folder. A downloaded copy counts only if `downloads` is set."""
        folder = depth_folder(self.depth_model) if self.depth_model else None
        if folder or not (self.depth_model and downloads):
            return folder
        from huggingface_hub import hf_hub_download

        try:
            config = hf_hub_download(self.depth_model, "config.json", local_files_only=True)
        except OSError as error:
            raise CandleError(f"{self.depth_model} has not been downloaded here") from error
        return Path(config).parent


@dataclass(frozen=True)
class InferStep:
    """One `candle infer`."""

    name: str
    """A name that is unique in the release, and safe in a path, a script and a diagram."""
    record: RunRecord
    model: UsedModel
    source: "Step | None" = None
    """The step whose results are its inputs, if it did not read the original images."""


@dataclass(frozen=True)
class EnsembleStep:
    """One `candle ensemble`, without its members of weight 0."""

    name: str
    record: RunRecord
    blend: Blend
    members: tuple["Step", ...]


Step = InferStep | EnsembleStep


def in_order(step: Step) -> Iterator[Step]:
    """A step and all steps before it, in the order in which they must run."""
    for earlier in step.members if isinstance(step, EnsembleStep) else filter(None, [step.source]):
        yield from in_order(earlier)
    yield step


def infer_steps(step: Step) -> list[InferStep]:
    return [each for each in in_order(step) if isinstance(each, InferStep)]


@dataclass
class StepReader:
    """Turns a run record into a step, and follows it back to the steps that made its inputs."""

    weights: Sequence[Path]
    assets: Assets
    """The new places of files that have moved since the run, as the user gave them."""
    progress: Progress
    _names: set[str] = field(default_factory=set)

    def read(self, record: RunRecord, later: tuple[str, ...] = ()) -> Step:
        """`later` holds the input folders of the later steps, so that no loop is followed."""
        if record.command == "ensemble":
            return self._read_ensemble(record, later)
        assets = _used_assets(record, self.assets)
        model = _open_model(record, _weights_file(record, self.weights), assets, self.progress)
        folders = [folder for folder in record.inputs if folder not in later]
        earlier = RunRecord.read_in(Path(folders[0])) if len(folders) == 1 else None
        source = self.read(earlier, (*later, *folders)) if earlier else None
        path = model.checkpoint.path
        is_named_by_run = path.stem in ("best", "last", "average")
        stem = f"{path.resolve().parent.name}-{path.stem}" if is_named_by_run else path.stem
        return InferStep(self._unique(stem), record, model, source)

    def _read_ensemble(self, record: RunRecord, later: tuple[str, ...]) -> EnsembleStep:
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
                    "reproduced; make it with candle infer, and run ensemble again"
                )
            members.append(self.read(member, later))
            facts = {"name": members[-1].name, "weights_sha256": None}
            entries.append(entry.model_copy(update=facts))
        blend = blend.model_copy(update={"members": tuple(entries)})
        return EnsembleStep(self._unique("blend"), record, blend, tuple(members))

    def _unique(self, wanted: str) -> str:
        base = re.sub(r"[^a-z0-9]+", "-", wanted.lower())[:60].strip("-") or "model"
        numbered = (f"{base}-{number}" for number in range(2, len(self._names) + 3))
        name = next(each for each in (base, *numbered) if each not in self._names)
        self._names.add(name)
        return name


def _open_model(record: RunRecord, weights: Path, assets: Assets, progress: Progress) -> UsedModel:
    checkpoint = open_checkpoint(weights, assets, progress, require_code=False)
    trained = checkpoint.config
    used = with_own_parts(trained, lambda part: _with_unchanged_code(part, record, assets.code))
    if "edited-code" not in record.allowed:
        refuse_edited_code(trained.code_hashes, used.code_hashes, weights.parent)
    checkpoint = replace(checkpoint, config=used)
    maps = Path(record.maps) if record.maps else None
    if maps and not maps.is_dir():
        raise CandleError(f"the maps that the run used are no longer in {maps}; put them back")
    return UsedModel(checkpoint, maps)


def _used_assets(record: RunRecord, given: Assets) -> Assets:
    """Find the assets that a run used, among those `given` and those at the recorded paths."""
    modules = (c for c in record.code if not is_file_source(c) and not Path(c).is_absolute())
    code = (*given.code, *modules, *(c for c in record.code if Path(c).exists()))
    if record.format_version == 1:  # It recorded no encoder and no depth model.
        return given.model_copy(update={"code": code})
    encoder = _local_asset(record, "encoder", given.encoder_weights, record.encoder_weights)
    depth = record.sources.get("depth_model")
    if depth and depth_folder(depth):  # It is a local folder's hash, and not a name on the hub.
        depth = str(_local_asset(record, "depth_model", given.depth_model, record.depth_model))
    return Assets(encoder_weights=encoder, depth_model=depth, code=code)


def _weights_file(record: RunRecord, given: Sequence[Path]) -> Path:
    recorded = Path(record.weights_path or record.weights)
    moved = (
        find_checkpoint(each) if is_hub_address(each) or each.is_dir() else each for each in given
    )
    for path in (*moved, recorded, *bundled_models().values()):
        if joined_hashes(path) == record.weights_sha256:
            return path
    problem = "has changed since it made" if recorded.is_file() else "is not here, and it made"
    raise CandleError(f"{recorded} {problem} the results; name the original file with --weights")


def _local_asset(
    record: RunRecord, part: str, given: str | Path | None, recorded: str | None
) -> Path | None:
    """The local encoder or depth model with the recorded hash. None if the run used none."""
    if not (digest := record.sources.get(part)):
        return None
    for path in map(Path, filter(None, (given, recorded))):
        if path.exists() and content_hash(path) == digest:
            return path
    if found := recall_location(digest):
        return found
    flag = {"encoder": "--encoder-weights", "depth_model": "--depth-model"}[part]
    raise CandleError(
        f"the local {part.replace('_', ' ')} that {record.weights} ran with has moved or changed; "
        f"name it with {flag}"
    )


def _changed_files(part: ModelPart, record: RunRecord) -> list[str]:
    """The part's files that the run did not use. Older records hashed the line endings too."""
    hashes = set(record.sources.get("code", "").split())
    texts = part.code_files().texts.items()
    return [name for name, text in texts if hashes.isdisjoint((source_hash(text), text_hash(text)))]


def _with_unchanged_code(part: ModelPart, record: RunRecord, code: Sequence[str]) -> ModelPart:
    """The part, from the code that made the results. Other code may have trained it."""
    for each in code:
        with suppress(CandleError):  # It may be the code of another member.
            found = part.with_code([each])
            if not _changed_files(found, record):
                return found
    changed = _changed_files(part.with_code(code), record)
    raise CandleError(
        f"{name_some(changed)} {'has' if len(changed) == 1 else 'have'} changed since the results "
        "were made; run infer again, or name the earlier code with --code"
    )
