"""Finding, downloading and loading frozen timm networks. A missing one is always an error."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from candle_cli.encoders import hub, transformers_format
from candle_cli.errors import CandleError, first_line
from candle_cli.storage.files import cache_folder
from candle_cli.storage.torch_files import StateDict, load_strictly, read_weights, state_dicts

DINOV3_LARGE = "vit_large_patch16_dinov3.lvd1689m"
DINOV2_SMALL = "facebook/dinov2-small"
CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
RESNET = "resnet50.a1_in1k"

# What a hub repository calls its weights, in order of preference.
_FILE_NAMES = (
    "model.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "open_clip_pytorch_model.bin",
)
# timm's families that can resize their position embeddings for each image.
_ANY_SIZE = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")


def split_download(name: str) -> tuple[str, Path | None]:
    """If `name` is the path of a downloaded repository, return its encoder's name and that path."""
    path = Path(os.path.expanduser(name))
    is_path = os.path.isfile(path / "config.json") or os.path.isfile(path)
    if name in transformers_format.ARCHITECTURES or not is_path:
        return name, None
    return transformers_format.name_of(path), path


def _timm_architecture(name: str) -> str:
    import timm  # Importing timm takes seconds, and networks without an encoder never need it.

    architecture = transformers_format.ARCHITECTURES.get(name, name.removeprefix("timm/"))
    if not timm.is_model(architecture):
        raise CandleError(
            f"unknown encoder {name}; use a timm name, transformers' name of a DINO such as "
            f"{DINOV2_SMALL}, or a folder that holds one"
        )
    return architecture


def build_untrained(name: str, **options: Any) -> Any:
    import timm

    architecture = _timm_architecture(name)
    if timm.models.is_model_in_modules(architecture, _ANY_SIZE):
        options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
        if "dinov3" in architecture:  # timm would pool by average; retrieval wants the class token.
            options["global_pool"] = "token"
    try:
        return timm.create_model(architecture, pretrained=False, **options)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise CandleError(f"cannot build the encoder {name}: {first_line(error)}") from error


def offline_path(name: str) -> Path:
    """Where a user may put an encoder's weights, so that nothing is downloaded."""
    return cache_folder() / "encoders" / f"{name.rpartition('/')[2]}.safetensors"


def _hub_files(name: str) -> tuple[str, tuple[str, ...]]:
    """The repository, which for CLIP is not the model's name, and the files to look for."""
    if name in transformers_format.ARCHITECTURES:
        return name, _FILE_NAMES[:1]
    import timm

    try:
        published = timm.models.get_pretrained_cfg(_timm_architecture(name))
    except RuntimeError as error:
        raise CandleError(f"unknown encoder {name}: {first_line(error)}") from error
    if not published or not published.hf_hub_id:
        raise CandleError(f"timm has no weights for {name} on the hub; name a local file")
    own = (published.hf_hub_filename,) if published.hf_hub_filename else ()
    return published.hf_hub_id, tuple(dict.fromkeys((*_FILE_NAMES, *own)))


def local_weights(name: str) -> Path | None:
    """The encoder's published weights, if they are on this disk already."""
    if offline_path(name).is_file():
        return offline_path(name)
    return hub.cached_file(*_hub_files(name))


def find_encoder_weights(name: str, file: Path | None = None, advice: str = "") -> Path:
    """The weights at `file`, which may be a folder, or else the published weights.

    `advice` is added to the error message if the download fails.
    """
    if file is None:
        advice = f"Save its .safetensors file as {offline_path(name)}{advice}"
        return local_weights(name) or hub.download_file(*_hub_files(name), advice)
    if file.is_dir():
        file = next((file / each for each in _FILE_NAMES if (file / each).is_file()), file)
    if not file.is_file() and not _shards(file):
        raise CandleError(f"no weights for {name} at {file}")
    return file


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("model-*-of-*.safetensors"))


class _WithoutRandomWeights(TorchFunctionMode):
    """Skips the random initialisation, which takes far longer than loading the real weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in ("uniform_", "kaiming_uniform_", "normal_", "erfinv_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def load_pretrained(name: str, file: Path | None = None, advice: str = "") -> Any:
    """Load and freeze a network. The format may be timm's, transformers' or the original."""
    architecture = _timm_architecture(name)
    file = find_encoder_weights(name, file, advice)
    weights = transformers_format.as_meta(_read(file))
    # timm's plain DINOv3 has no attention biases, and would silently drop those in the file.
    has_biases = "dinov3" in architecture and any(
        key.endswith((".qkv.bias", ".q_bias")) for key in weights
    )
    with _WithoutRandomWeights():
        network: nn.Module = build_untrained(name, **({"qkv_bias": True} if has_biases else {}))
    mismatch = f"{file} does not hold {name}"
    load_strictly(network, _as_timm(weights, network, mismatch), mismatch)
    return network.eval().requires_grad_(False)


def _read(file: Path) -> StateDict:
    if file.is_dir():
        return {key: value for shard in _shards(file) for key, value in read_weights(shard).items()}
    tables = dict(state_dicts(read_weights(file)))
    largest = max(tables.values(), key=len, default={})
    # timm looks for the state dict under these keys, in this order.
    usual = (tables.get(place) for place in ("model_ema", "model", "module", "state_dict"))
    weights = next(filter(None, usual), largest)
    return {key.removeprefix("module."): value for key, value in weights.items()}


def _as_timm(weights: StateDict, network: nn.Module, mismatch: str) -> StateDict:
    """Convert an original release to timm's keys, with the converter of the network's family."""
    families = (sys.modules[kind.__module__] for kind in type(network).__mro__)
    convert = next(filter(None, (getattr(f, "checkpoint_filter_fn", None) for f in families)), None)
    if convert is None or weights.keys() == network.state_dict().keys():
        return weights
    try:
        with redirect_stdout(sys.stderr):
            return dict(convert(weights, network))
    except Exception as error:  # Another network's weights fail in any way.
        raise CandleError(f"{mismatch}: {first_line(error)}") from error


def normalise(image: Tensor, network: Any) -> Tensor:
    """Apply the mean and standard deviation that the network was trained with."""
    mean, deviation = (
        image.new_tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )
    return (image - mean) / deviation
