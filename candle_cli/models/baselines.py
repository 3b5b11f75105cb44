"""Published networks that candle knows by name. Their code stays in the user's own clone.

Each class says where the network is defined, how to build it, and what to pass it.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, get_args
from unittest.mock import patch

import torch
import torch.nn.functional as F
from pydantic import Field, JsonValue, PositiveInt
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.models.external import OwnNetwork
from candle_cli.models.priors import Priors
from candle_cli.models.runner import Runner

Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each tensor in a file of weights."""


class Baseline(OwnNetwork):
    defined_in: ClassVar[str]
    """The network's FILE.py:CLASS in its repository."""

    @property
    def reference(self) -> str:
        return self.defined_in

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        """The fields that suit these weights, where a repository has several variants."""
        return {}

    def needs(self, factory: Any) -> dict[str, Any]:
        return {}  # Each subclass states its needs as the defaults of `dino` and `geometry`.

    def runner(self, network: nn.Module) -> Runner:
        return replace(super().runner(network), call=self.call)

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        return network(image)


def _indices(shapes: Shapes, pattern: str) -> list[int]:
    """The numbers that stand for `#` in the keys that start with `pattern`."""
    regex = re.compile(re.escape(pattern).replace(r"\#", r"(\d+)"))
    return sorted({int(match[1]) for key in shapes if (match := regex.match(key))})


def _block_counts(shapes: Shapes, pattern: str) -> list[int]:
    """The number of blocks in each stage. In `pattern`, `@` is the stage and `#` is the block."""
    stages = _indices(shapes, pattern.partition("@")[0] + "#.")
    return [len(_indices(shapes, pattern.replace("@", str(stage)))) for stage in stages]


def _size(shapes: Shapes, key: str, axis: int = 0) -> int | None:
    return shapes[key][axis] if key in shapes else None


def _as_arguments(**values: Any) -> dict[str, Any]:
    """Leave out the values that the weights did not show, so that the class's defaults apply."""
    return {"args": {name: value for name, value in values.items() if value not in (None, [])}}


@contextmanager
def _without_pretrained_files() -> Iterator[None]:
    """Skip a constructor's loading of ConvNeXt, whose weights the checkpoint replaces anyway."""
    with patch("torch.load"), patch.object(nn.Module, "load_state_dict"):
        yield


class IFBlend(Baseline):
    kind: Literal["ifblend"] = "ifblend"
    size_multiple: PositiveInt | None = 32
    defined_in = "ifblend.py:IFBlend"

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        return _as_arguments(
            in_channels=_size(shapes, "in_conv.weight") or 16,
            use_gcb=any(key.startswith("gcb.") for key in shapes),
            blend="c1.fp.conv.weight" in shapes,
        )

    def create(self, factory: Any, **offered: Any) -> nn.Module:
        with _without_pretrained_files():
            return factory(**self.args | {"device": "cpu"})

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        """Its deepest convolution fails on an image with a side under 128 pixels."""
        height, width = image.shape[2:]
        padding = (0, max(0, 128 - width), 0, max(0, 128 - height))
        return network(F.pad(image, padding, mode="replicate"))[..., :height, :width]


class RLN2(Baseline):
    kind: Literal["rln2"] = "rln2"
    variant: Literal["S", "Sf", "L", "Lf"] = "S"
    """Small or large ConvNeXt, and with `f` the wavelet branch."""
    size_multiple: PositiveInt | None = 32

    @property
    def reference(self) -> str:
        number = {"S": 83, "Sf": 38, "L": 63, "Lf": 36}[self.variant]
        return f"basicsr/models/archs/cc{number}_arch.py:CC{number}"

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        is_large = _size(shapes, "encoder.downsample_layers.0.0.weight") == 256
        has_wavelets = any(key.startswith("dwtl_1.") for key in shapes)
        variant = ("L" if is_large else "S") + ("f" if has_wavelets else "")
        blocks = len(_indices(shapes, "inner_stage.#."))
        return {"variant": variant, **_as_arguments(num_blocks=blocks or None)}

    def create(self, factory: Any, **offered: Any) -> nn.Module:
        with _without_pretrained_files():
            return factory(**self.args)


class PromptNorm(Baseline):
    kind: Literal["promptnorm"] = "promptnorm"
    geometry: Literal["depth", "normals", "none"] = "normals"
    size_multiple: PositiveInt | None = 8
    defined_in = "model.py:PromptNorm"

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        return _as_arguments(decoder=True)

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        normals = priors.aligned(priors.required_geometry()[:, :3], image.shape[2:])
        return network(image, (normals + 1) / 2)


class SFNet(Baseline):
    kind: Literal["sfnet"] = "sfnet"
    output_index: int | None = -1
    size_multiple: PositiveInt | None = 8
    defined_in = "Image_dehazing/models/SFNet.py:SFNet"
    """The repository has a copy for each task. The root may be another task's folder."""

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        return _as_arguments(num_res=len(_indices(shapes, "Encoder.0.layers.#.")) or None)

    def create(self, factory: Any, **offered: Any) -> nn.Module:
        # Its test mode pools over windows whose size is known only for the authors' data sets.
        has_mode = "mode" in inspect.signature(factory).parameters
        return factory(**({"mode": ["train", ""]} if has_mode else {}) | self.args)


class HINet(Baseline):
    kind: Literal["hinet"] = "hinet"
    output_index: int | None = -1
    defined_in = "basicsr/models/archs/hinet_arch.py:HINet"

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        normalised = _indices(shapes, "down_path_1.#.norm.")
        return _as_arguments(
            wf=_size(shapes, "conv_01.weight"),
            depth=len(_indices(shapes, "down_path_1.#.")) or None,
            hin_position_left=min(normalised, default=None),
            hin_position_right=max(normalised, default=None),
        )


def _shortest_ratio(inner: int, width: int) -> float:
    """The ratio with the fewest digits for which `int(ratio * width)` is `inner`."""
    ratios = (round((inner + 0.5) / width, digits) for digits in count())
    return next(ratio for ratio in ratios if int(ratio * width) == inner)


class MambaIR(Baseline):
    kind: Literal["mambair"] = "mambair"
    size_multiple: PositiveInt | None = 1
    defined_in = "basicsr/archs/mambair_arch.py:MambaIR"

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        scan = "layers.0.residual_group.blocks.0.self_attention"
        width, inner = _size(shapes, "conv_first.weight"), _size(shapes, f"{scan}.out_norm.weight")
        return _as_arguments(
            upscale=1,
            embed_dim=width,
            depths=_block_counts(shapes, "layers.@.residual_group.blocks.#."),
            d_state=_size(shapes, f"{scan}.A_logs", 1),
            mlp_ratio=_shortest_ratio(inner, width) if width and inner else None,
        )


class AuthorsCandle(Baseline):
    """CANDLE as its authors released it, and not candle's own implementation of the paper."""

    kind: Literal["authors-candle"] = "authors-candle"
    refiner_args: dict[str, JsonValue] | None = None
    """The arguments of their NAFNet, if the weights are from their joint training."""
    dino: bool = True
    size_multiple: PositiveInt | None = 8
    defined_in = "model.py:CANDLE"

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        # The weights do not show these three switches, so they are as in the authors' scripts.
        settings = _as_arguments(
            decoder=True,
            use_psf_dr=True,
            use_hvi_bottleneck=False,
            dino_dim=_size(shapes, "dino_to_query.0.weight", 1),
            query_dim=_size(shapes, "dino_to_query.0.weight"),
        )
        if "refine.intro.weight" in shapes:
            settings["refiner_args"] = {
                "width": _size(shapes, "refine.intro.weight"),
                "middle_blk_num": len(_indices(shapes, "refine.middle_blks.#.")),
                "enc_blk_nums": _block_counts(shapes, "refine.encoders.@.#."),
                "dec_blk_nums": _block_counts(shapes, "refine.decoders.@.#."),
            }
        return settings

    def create(self, factory: Any, **offered: Any) -> nn.Module:
        token_width = offered["token_width"]
        if self.args.get("dino_dim", token_width) != token_width:
            raise CandleError(
                f"these weights take tokens of {self.args['dino_dim']} channels, and the encoder "
                f"gives {token_width}; name the one that they were trained with, with --encoder"
            )
        coarse = factory(**self.args)
        if self.refiner_args is None:
            return coarse
        refiner = self.user_code.import_beside("refine_nafnet.py:RefineNAFNet")
        return _CoarseThenRefine(coarse, refiner(**self.refiner_args))

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        grid = priors.semantic[0].shape[2:]
        if priors.windows is not None:  # A crop keeps the tokens' density.
            shares = priors.windows[0, 2:].flip(0).tolist()
            grid = torch.Size(max(1, round(n * s)) for n, s in zip(grid, shares, strict=True))
        return network(image, torch.stack([priors.aligned(t, grid) for t in priors.semantic], 1))


class _CoarseThenRefine(nn.Module):
    """The two parts have the names that they have in the authors' checkpoints."""

    def __init__(self, coarse: nn.Module, refine: nn.Module) -> None:
        super().__init__()
        self.coarse, self.refine = coarse, refine

    def forward(self, image: Tensor, tokens: Tensor) -> Tensor:
        return self.refine(self.coarse(image, tokens))


_AnyBaseline = IFBlend | RLN2 | PromptNorm | SFNet | HINet | MambaIR | AuthorsCandle
BaselineConfig = Annotated[_AnyBaseline, Field(discriminator="kind")]
BASELINES: dict[str, type[Baseline]] = {
    baseline.model_fields["kind"].default: baseline for baseline in get_args(_AnyBaseline)
}
