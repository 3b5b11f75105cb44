"""A checkpoint as a source of results: it restores each input, and no image is written."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from candle_cli.checkpoints.assets import Assets
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.identity import recipe_as_trained, training_run
from candle_cli.data.pairs import Pair
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.photo import Photo
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import InferenceSettings, as_flags
from candle_cli.runtime.devices import device_name
from candle_cli.runtime.user_code import user_code_errors
from candle_cli.scoring.named_paths import NamedPath
from candle_cli.scoring.sources import Source
from candle_cli.storage.hashing import joined_hashes
from candle_cli.storage.records import ImageRecord


@dataclass(frozen=True, kw_only=True)
class CheckpointSource(Source):
    """Its `files` are the inputs. The weights are read only by `load`, to save memory."""

    assets: Assets
    device: torch.device
    maps: list[Path] | None
    model: object
    """The hashes of the weights, the code and the encoder."""

    def identity(self, index: int) -> object:
        map_hash = self.maps and joined_hashes(self.maps[index])
        return [self.model, self.settings, self.device_name, map_hash]

    def load(self) -> Callable[[int, Photo], tuple[Photo, ImageRecord]]:
        checkpoint = open_checkpoint(self.given.location, self.assets)
        with user_code_errors("the network failed"):
            model = checkpoint.build(self.device, has_maps=bool(self.maps))
        pipeline = Pipeline(model, InferenceSettings.parse(self.settings, "settings"))

        def restore(index: int, photo: Photo) -> tuple[Photo, ImageRecord]:
            with user_code_errors("the network failed"):
                result, record = pipeline.run(
                    photo, photo.pixels.dtype, self.maps[index] if self.maps else None
                )
            if record.is_fallback:
                refuse(
                    "low-memory",
                    f"memory ran out on {self.files[index].path}, and smaller tiles change the "
                    "result; free some memory, or choose --mode tiled with a --tile that fits",
                )
            return result, record.model_copy(update={"data_files": checkpoint.data_files()})

        return restore


def checkpoint_sources(
    given: NamedPath,
    checkpoint: Checkpoint,
    choices: Sequence[InferenceSettings],
    pairs: Sequence[Pair],
    inputs: list[ImageFile],
    assets: Assets,
    device: torch.device,
) -> Iterator[CheckpointSource]:
    """A source for each choice of settings."""
    config, maps = checkpoint.config, _maps(pairs, checkpoint.geometry)
    files = {
        "code": list(checkpoint.code),
        "encoder_weights": assets.encoder_weights if config.uses_encoder else None,
        "depth_model": assets.depth_model if config.used_depth and not maps else None,
        "maps": "MAPS" if maps else None,
    }
    documents = [settings.model_dump() for settings in choices]
    varied = [key for key in documents[0] if len({each[key] for each in documents}) > 1]
    for settings, document in zip(choices, documents, strict=True):
        flags = {"weights": given.location} | settings.model_dump(exclude_defaults=True) | files
        tta = settings.choose_tta(config.tta)
        yield CheckpointSource(
            given,
            inputs,
            checkpoint.training,
            given.location,
            frozenset({checkpoint.sha256, training_run(checkpoint)} - {""}),
            settings=settings.model_dump(mode="json") | {"tta": tta},
            flags=" ".join(as_flags({key: document[key] for key in varied})),
            recipe=recipe_as_trained(checkpoint),
            tta=tta,
            device_name=device_name(device),
            command=shlex.join(["candle", "infer", "INPUTS", "-o", "results", *as_flags(flags)]),
            assets=assets,
            device=device,
            maps=maps,
            model=[checkpoint.sha256, checkpoint.sources],
        )


def _maps(pairs: Sequence[Pair], geometry: str) -> list[Path] | None:
    """The data set's depth or normal maps, if the model takes them and every pair has one."""
    maps = [{"depth": pair.depth, "normals": pair.normal}.get(geometry) for pair in pairs]
    if geometry == "normals" and (lacking := [pair.name for pair in pairs if not pair.normal]):
        raise CandleError(f"normal guidance needs a map in normal/ for {name_some(lacking)}")
    return [path for path in maps if path] if all(maps) else None
