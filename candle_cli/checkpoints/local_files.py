"""Finding the local encoder or depth model that a checkpoint was trained with.

A checkpoint names such a file by the hash of its content, and never by its path. The cache on each
machine maps that hash to the place where the file was last used.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import StringConstraints

from candle_cli.checkpoints.assets import Assets
from candle_cli.doubts import refuse
from candle_cli.encoders import pretrained
from candle_cli.encoders.depth import DepthConfig, depth_folder
from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import with_references, without_folders
from candle_cli.storage.files import WriteError, cache_folder, write_bytes
from candle_cli.storage.hashing import content_hash

_Sha256 = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
_PUBLISHED_DEPTH = DepthConfig().model


class LocalFiles(Settings):
    """Hashes of the local files that a model was trained with. None for a download."""

    encoder: _Sha256 | None = None
    depth_model: _Sha256 | None = None

    def updated(self, config: ModelConfig) -> "LocalFiles":
        """Add the hashes of the files that `config` names, and remember where those files are."""
        paths = {
            "encoder": _encoder_file(config) if config.encoder.file else None,
            "depth_model": depth_folder(config.depth.model) if config.used_depth else None,
        }
        hashes = {key: _remember_location(p) for key, p in paths.items() if p and p.exists()}
        return self.model_copy(update=hashes)

    def check(self, config: ModelConfig) -> None:
        """Refuse an encoder or a depth model in `config` that is not the one of training."""
        if self.encoder and config.uses_encoder:
            # Older checkpoints have the hash of the whole folder that held the weights.
            places = (config.encoder.file, _encoder_file(config))
            _check_hash("encoder", self.encoder, places, "--encoder-weights")
        if self.depth_model and config.used_depth:
            folder = depth_folder(config.depth.model)
            _check_hash("depth model", self.depth_model, (folder,), "--depth-model")


def _encoder_file(config: ModelConfig) -> Path | None:
    """The weights that the encoder would load. The published ones are downloaded if need be."""
    if config.uses_encoder:
        with suppress(CandleError):
            return pretrained.find_encoder_weights(config.encoder.name, config.encoder.file)
    return None


def _check_hash(part: str, digest: str, places: tuple[Path | None, ...], flag: str) -> None:
    found = [place for place in places if place and place.exists()]
    if not any(content_hash(place) == digest for place in found):
        problem = f"{found[0]} has other contents" if found else "it is not here"
        refuse(
            "other-encoder",
            f"the model was trained with a local {part}, and {problem}. Name the right one with "
            f"{flag}; its SHA-256 starts with {digest[:12]}",
        )


def without_paths(model: dict[str, Any]) -> dict[str, Any]:
    """Remove local paths from the `model` table of a recipe or a checkpoint."""
    model = with_references(model, without_folders)
    if model.get("members") and all(model["members"]):  # Their files are not read again.
        model = without_folders_of_weights(model)
    if "encoder" in model:
        model["encoder"] = model["encoder"] | {"file": None}
    if depth_folder(model.get("depth", {}).get("model", _PUBLISHED_DEPTH)):
        model["depth"] = model["depth"] | {"model": _PUBLISHED_DEPTH}
    return model


def without_folders_of_weights(value: Any) -> Any:
    """A copy of a document, in which each absolute path of weights has become the file's name."""
    if isinstance(value, dict):
        return {key: without_folders_of_weights(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_folders_of_weights(item) for item in value]
    is_weights = isinstance(value, str) and value.endswith((".safetensors", ".pth", ".pt", ".ckpt"))
    return Path(value).name if is_weights and Path(value).is_absolute() else value


def with_assets(config: ModelConfig, trained_with: LocalFiles, assets: Assets) -> ModelConfig:
    """Point `config` at an encoder and a depth model on this machine.

    For each, use the one in `assets`, or else the one used in training, or else the published one.
    """
    encoder, depth = config.encoder, config.depth
    encoder_weights, depth_model = assets.encoder_weights, assets.depth_model
    if not encoder_weights and config.uses_encoder and (encoder.file or trained_with.encoder):
        encoder_weights = _find_again(encoder.file, trained_with.encoder)

    folder = depth_folder(depth.model)
    if not depth_model and (folder or trained_with.depth_model):
        depth_model = str(_find_again(folder, trained_with.depth_model) or _PUBLISHED_DEPTH)
    return config.model_copy(
        update={
            "encoder": encoder.model_copy(update={"file": encoder_weights}),
            "depth": depth.model_copy(update={"model": depth_model or depth.model}),
        }
    )


def identify_assets(config: ModelConfig) -> dict[str, str]:
    """The hash or name of each asset that is not the default."""

    def identify(path: Path) -> str:
        return content_hash(path) if path.exists() else "absent"

    found = {}
    if config.uses_encoder and config.encoder.file:
        found["encoder"] = identify(config.encoder.file)
    if config.used_depth and config.depth.model != _PUBLISHED_DEPTH:
        folder = depth_folder(config.depth.model)
        found["depth_model"] = identify(folder) if folder else config.depth.model
    if config.own_parts:
        found["code"] = " ".join(sorted(config.code_hashes.values()))
    return found


def _remember_location(path: Path) -> str:
    """Note in the cache where a file or folder is, and return its hash."""
    digest = content_hash(path)
    with suppress(WriteError):  # With a read-only cache, the user names the file each time.
        write_bytes(cache_folder() / "locations" / digest, os.fsencode(path.absolute()))
    return digest


def recall_location(digest: str) -> Path | None:
    """The file or folder with this hash, if it is still where it was last used."""
    try:
        path = Path(os.fsdecode((cache_folder() / "locations" / digest).read_bytes()))
        return path if content_hash(path) == digest else None
    except OSError:
        return None


def _find_again(path: Path | None, digest: str | None) -> Path | None:
    """Use the config's path if it has one that exists. Otherwise, look the hash up."""
    if path and os.path.exists(path):  # Unlike `Path.exists`, it accepts a forbidden folder.
        return path
    return recall_location(digest) if digest else None
