"""The real LPIPS and FID networks, with their official weights. Nothing stands in for them."""

import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.metrics.metric import UnavailableError
from candle_cli.storage.files import cache_folder
from candle_cli.storage.weight_files import load_strictly, read_weights

_URLS = {
    "alexnet": "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
    "inception": (
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth"
    ),
}


def find_weights(name: str, folder: Path | None) -> Path | None:
    """`name`'s file in the user's folder or, without one, among earlier downloads."""
    candidates = (
        (folder or cache_folder() / "metrics") / f"{name}{suffix}"
        for suffix in (".safetensors", ".pth")
    )
    return next((path for path in candidates if path.is_file()), None)


def _fetch(name: str, folder: Path | None) -> tuple[Path, dict[str, Tensor]]:
    path = find_weights(name, folder)
    if path is None and folder is not None:
        raise UnavailableError(
            f"no {name}.safetensors or {name}.pth in {folder}; get {_URLS[name]}"
        )
    if path is None:
        path = cache_folder() / "metrics" / f"{name}.pth"
        checksum = Path(_URLS[name]).stem.rpartition("-")[2]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(_URLS[name], str(path), checksum, progress=False)
        except (OSError, RuntimeError) as error:
            raise UnavailableError(
                f"cannot download {_URLS[name]}; save it as {name}.pth in a folder, and name that "
                "with --metric-weights or CANDLE_METRIC_WEIGHTS"
            ) from error
    return path, read_weights(path)


def load_lpips(folder: Path | None) -> Any:
    """LPIPS v0.1 on AlexNet."""
    path, weights = _fetch("alexnet", folder)
    import lpips

    with warnings.catch_warnings(action="ignore"):  # It uses torchvision's old arguments.
        network = lpips.LPIPS(net="alex", pretrained=False, pnet_rand=True, verbose=False)
    # lpips cannot read its own calibration file with newer torch.
    calibration = read_weights(Path(lpips.__file__).parent / "weights/v0.1/alex.pth")
    heads = nn.ModuleDict({f"lin{index}": head for index, head in enumerate(network.lins)})
    load_strictly(heads, calibration, "the lpips package is damaged")
    # The random trunk is replaced here, strictly: left in place, it gives plausible nonsense.
    trunk = nn.Sequential(*(layer for part in network.net.children() for layer in part))
    features = {
        key.removeprefix("features."): value
        for key, value in weights.items()
        if key.startswith("features.")
    }
    load_strictly(trunk, features, f"{path} is not torchvision's AlexNet")
    return network.eval().requires_grad_(False)


def load_inception(folder: Path | None) -> nn.Module:
    """pytorch-fid's Inception. It takes B×3×299×299 in [0, 1]."""
    path, weights = _fetch("inception", folder)
    from pytorch_fid import inception

    # It has no argument for a weights file, and would download its own.
    with mock.patch.object(inception, "load_state_dict_from_url", return_value=weights):
        try:
            network: nn.Module = inception.InceptionV3(resize_input=False)
        except RuntimeError as error:
            raise CandleError(f"{path} is not pytorch-fid's Inception") from error
    return network.eval().requires_grad_(False)
