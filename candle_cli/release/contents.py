"""The files in a release: candle's source, the models, the user's code and the requirements."""

import json
import platform
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from itertools import islice
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from candle_cli.checkpoints.checkpoint import Checkpoint, ForeignCheckpointError
from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.errors import CandleError
from candle_cli.models.external import SpandrelConfig
from candle_cli.release.steps import EnsembleStep, InferStep, Step, UsedModel, in_order
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.user_code import is_file_source, references_in, split_reference
from candle_cli.storage.files import find_files, is_hidden, to_json
from candle_cli.storage.records import TrainingRecord
from candle_cli.version import __version__

DISTRIBUTION = "candle-cli"
LAUNCHER = "src/run_candle.py"

_ABSOLUTE_PATH = re.compile(r'"(/|[A-Za-z]:[/\\])')
_PACKAGE = Path(__file__).parent.parent
_LAUNCHER_TEXT = '''\
"""Runs the copy of candle in this folder, even if another version is installed."""

from candle_cli.cli.app import main

if __name__ == "__main__":
    main()
'''


@dataclass
class Contents:
    """What goes into a release. `copies` and `texts` are keyed by their path in it."""

    copies: dict[str, Path] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    paths: dict[str, dict[str, PurePosixPath]] = field(default_factory=dict)
    """For each step, the flags whose values are paths in the release. `code` is a folder."""
    libraries: set[str] = field(default_factory=set)
    """What the models import besides candle's own requirements."""
    code_folders: Sequence[Path] = ()
    """Where to look for the files of the user's losses and augmentation."""
    downloads: list[str] = field(default_factory=list)
    """The pretrained models that are not included, so that the script downloads them."""

    @classmethod
    def of(
        cls, last: Step, includes: Sequence[Path], code: Sequence[str], *, offline: bool
    ) -> "Contents":
        folders = (path if path.is_dir() else path.parent for path in map(Path, code))
        contents = cls(code_folders=[*folders, Path()])
        contents._add_candle()
        for step in in_order(last):
            if isinstance(step, EnsembleStep):
                path = PurePosixPath(f"weights/{step.name}.json")
                contents.texts[str(path)] = to_json(step.blend.document()) + "\n"
                contents.paths[step.name] = {"blend": path}
            else:
                contents._add_model(step, includes, offline=offline)
        if not any("code" in paths for paths in contents.paths.values()):
            contents._include(includes, [], PurePosixPath("code"))
        return contents

    def _add_candle(self) -> None:
        """Add candle's source, since it is not on PyPI, but not the bundled models."""
        for name, path in _files_below(_PACKAGE).items():
            if not name.startswith("weights/"):
                self.copies[f"src/candle_cli/{name}"] = path
        self.texts[LAUNCHER] = _LAUNCHER_TEXT
        if licence := metadata.distribution(DISTRIBUTION).read_text("licenses/LICENSE"):
            self.texts["src/LICENSE"] = licence

    def _add_model(self, step: InferStep, includes: Sequence[Path], *, offline: bool) -> None:
        model, weights = step.model, step.model.checkpoint.path
        parts = {
            "weights": (weights, f"weights/{step.name}"),
            "encoder_weights": (model.encoder_files(downloads=offline), f"encoders/{step.name}"),
            "depth_model": (model.depth_files(downloads=offline), f"depth/{step.name}"),
        }
        paths = {key: self._add(source, stem) for key, (source, stem) in parts.items() if source}
        if model.maps:
            paths["maps"] = PurePosixPath("maps", step.name)
            for path in find_files(model.maps, MAP_SUFFIXES):
                self.copies[str(paths["maps"] / path.relative_to(model.maps).as_posix())] = path
        folders = [weights.parent / "code", *self.code_folders]
        trained_with = _training_code(model.checkpoint.training, folders)
        self._include(trained_with, [], PurePosixPath("code", step.name))
        if model.own_parts:  # Their files replace a loss's file of the same name.
            paths["code"] = PurePosixPath("code", step.name)
            self._add_code(model, includes, paths["code"])
        if model.depth_model:
            self.libraries.add("transformers")
        if isinstance(model.checkpoint.config.network, SpandrelConfig):
            self.libraries |= {"spandrel", "spandrel_extra_arches"}
        for key, name in (("encoder_weights", model.encoder), ("depth_model", model.depth_model)):
            if name and key not in paths and name not in self.downloads:
                self.downloads.append(name)
        self.paths[step.name] = paths

    def _add(self, source: Path, stem: str) -> PurePosixPath:
        """Add a file, or the files directly in a folder. A file that steps share is added once."""
        if not source.is_dir():
            known = (name for name, path in self.copies.items() if path.samefile(source))
            name = next(known, stem + source.suffix.lower())
            self.copies[name] = source
            return PurePosixPath(name)
        for path in sorted(source.iterdir()):
            if path.is_file() and not is_hidden(path.name):
                self.copies[f"{stem}/{path.name}"] = path
        return PurePosixPath(stem)

    def _add_code(self, model: UsedModel, includes: Sequence[Path], folder: PurePosixPath) -> None:
        roots = []
        for key, part in model.own_parts.items():
            code, own = part.code_files(), folder / model.code_folders[key]
            self.copies |= {str(own / name): path for name, path in code.paths.items()}
            self.libraries |= code.libraries
            roots += [path.parents[name.count("/")] for name, path in code.paths.items()]
        self._include(includes, roots, folder)

    def _include(self, paths: Sequence[Path], roots: Sequence[Path], folder: PurePosixPath) -> None:
        """Add files and folders. One inside a folder of `roots` keeps its relative path."""
        for given in paths:
            if not given.exists():
                raise CandleError(f"{given} does not exist")
            place = given.resolve()
            root = next((root for root in roots if place.is_relative_to(root)), place.parent)
            for path in _files_below(place).values() if place.is_dir() else [place]:
                self.copies[str(folder / path.relative_to(root).as_posix())] = path


def copy_weights(source: Path, target: Path) -> None:
    """Copy a file of weights. An older checkpoint may hold local paths, and is written afresh."""
    with suppress(ForeignCheckpointError):
        stored = Checkpoint.read(source)
        if _ABSOLUTE_PATH.search(
            json.dumps([stored.config.document(), stored.training.document()])
        ):
            stored.write(target)
            return
    shutil.copyfile(source, target)


def _training_code(training: TrainingRecord, folders: Sequence[Path]) -> list[Path]:
    """The files of the user's losses and augmentation, from the first of `folders` with each."""
    used = {key: training.recipe.get(key) for key in ("loss", "stages", "data")}
    sources = {split_reference(reference)[0] for reference in references_in(used)}
    found = _training_code(training.started_from, folders) if training.started_from else []
    for source in filter(is_file_source, sorted(sources)):
        places = (folder / name for folder in folders for name in (source, Path(source).name))
        found += islice(filter(Path.is_file, places), 1)
    return found


def _files_below(folder: Path) -> dict[str, Path]:
    found = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        name.as_posix(): path
        for name, path in found.items()
        if not any(is_hidden(part) or part == "__pycache__" for part in name.parts)
    }


def pinned_requirements(libraries: Collection[str], progress: Progress) -> str:
    """`requirements.txt`: the installed versions of all that candle and `libraries` depend on.

    `libraries` are import names.
    """
    providers = metadata.packages_distributions() if libraries else {}
    pending = list(_needs(metadata.distribution(DISTRIBUTION)))
    pending += (Requirement(name) for each in libraries for name in providers.get(each, ()))
    lines: dict[str, str] = {}
    while pending:
        requirement = pending.pop()
        if (name := canonicalize_name(requirement.name)) in (*lines, DISTRIBUTION):
            continue
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # conda may provide it under another name.
            lines[name] = f"{name}{requirement.specifier}"
            continue
        lines[name] = _pin(name, installed, progress)
        pending += _needs(installed)
    heading = (
        f"# Pinned on Python {platform.python_version()}, {platform.system()}.\n"
        f"# candle {__version__} itself is in src/, and needs no installing.\n"
    )
    return heading + "".join(f"{lines[name]}\n" for name in sorted(lines))


def _needs(distribution: metadata.Distribution) -> Iterator[Requirement]:
    """The direct requirements. Extras are not needed, and pip adds the platform's own."""
    return (each for each in map(Requirement, distribution.requires or ()) if not each.marker)


def _pin(name: str, installed: metadata.Distribution, progress: Progress) -> str:
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url, vcs = origin.get("url", ""), origin.get("vcs_info")
    if url.startswith("https://"):
        return f"{name} @ " + (f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url)
    if origin and installed.read_text("INSTALLER") != "conda":
        progress.notice(
            f"{name} was not installed from an index, so pip may not find the version that "
            "requirements.txt names"
        )
    version = Version(installed.version)
    # A local version such as +cu130 is not on PyPI.
    return f"{name}=={version.public}" + (f"  # ran as +{version.local}" if version.local else "")
