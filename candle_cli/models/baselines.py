"""Published networks that candle knows by name. Their code stays in the user's own clone.

Each class says where the network is defined, how to build it, what to pass it, and how its authors
test it.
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
from candle_cli.models.external import FOREIGN, OwnNetwork
from candle_cli.models.priors import Priors
from candle_cli.models.procedure import Fewest, Sections, Sliding, Tiles
from candle_cli.models.runner import Runner
from candle_cli.runtime.parts import asked_for

Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each tensor in a file of weights."""


class Baseline(OwnNetwork):
    defined_in: ClassVar[str]
    """The network's FILE.py:CLASS in its repository."""
    encoder: ClassVar[Mapping[str, Any]] = {}
    """The `model.encoder` settings that give the authors' features."""
    imported: bool = True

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
    procedure = replace(FOREIGN, min_side=128)

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        return _as_arguments(
            in_channels=_size(shapes, "in_conv.weight") or 16,
            use_gcb=any(key.startswith("gcb.") for key in shapes),
            blend="c1.fp.conv.weight" in shapes,
        )

    def create(self, factory: Any, **offered: Any) -> nn.Module:
        with _without_pretrained_files():
            return factory(**self.args)


class RLN2(Baseline):
    kind: Literal["rln2"] = "rln2"
    variant: Literal["S", "Sf", "L", "Lf"] = "S"
    """Small or large ConvNeXt, and with `f` the wavelet branch."""
    size_multiple: PositiveInt | None = 32
    procedure = replace(FOREIGN, size=(1440, 1080), padding="reflect")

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
    normals_order: Literal["xyz", "zyx"] = "xyz"
    """The order of the channels in its files of normals, and in its input."""
    defined_in = "model.py:PromptNorm"

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        # The authors save x, y, z with OpenCV, which reverses them, and read them with Pillow.
        return {"normals_order": "zyx", **_as_arguments(decoder=True)}

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        normals = priors.aligned(priors.required_geometry()[:, :3], image.shape[2:])
        normals = normals.flip(1) if self.normals_order == "zyx" else normals
        return network(image, (normals + 1) / 2)


class SFNet(Baseline):
    kind: Literal["sfnet"] = "sfnet"
    output_index: int | None = -1
    size_multiple: PositiveInt | None = 8
    test_set: str = ""
    """The data set whose pooling windows it is tested with. By default, that of its script."""
    defined_in = "Image_dehazing/models/SFNet.py:SFNet"
    """The repository has a copy for each task. The root may be another task's folder."""
    procedure = replace(FOREIGN, padding="reflect")

    def needs(self, factory: Any) -> dict[str, Any]:
        by_task = {"Image_desnowing": "CSD", "Motion_deblurring": "GOPRO"}
        task = self.user_code.file and self.user_code.file.parent.parent.name
        return {"test_set": by_task.get(str(task), "Indoor")}

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        return _as_arguments(num_res=len(_indices(shapes, "Encoder.0.layers.#.")) or None)

    def create(self, factory: Any, **offered: Any) -> nn.Module:
        has_mode = "mode" in inspect.signature(factory).parameters
        test_set = self.test_set or self.needs(factory)["test_set"]
        return factory(**({"mode": ["test", test_set]} if has_mode else {}) | self.args)

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        """Pool globally in training. In a test, let each image set the size of the windows.

        The authors' layer would keep the size that the first image gave it.
        """
        for pool in (module for module in network.modules() if hasattr(module, "base_size")):
            vars(pool)["kernel_size"] = image.shape[2:] if network.training else None
        return network(image)


class HINet(Baseline):
    kind: Literal["hinet"] = "hinet"
    output_index: int | None = -1
    defined_in = "basicsr/models/archs/hinet_arch.py:HINet"
    procedure = replace(FOREIGN, tiles=Tiles(Fewest(256), Fewest(256)))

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
    procedure = replace(FOREIGN, tiles=Tiles(Sections(200), Sections(200)))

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


def _check_width(saved: object, token_width: int) -> None:
    if saved not in (None, token_width):
        raise CandleError(
            f"these weights take tokens of {saved} channels, and the encoder gives {token_width}; "
            "name the one that they were trained with, with --encoder"
        )


def _tokens_in_view(priors: Priors) -> list[Tensor]:
    """The tokens of what the network sees. A crop keeps their density."""
    grid = priors.semantic[0].shape[2:]
    if priors.windows is not None:
        shares = priors.windows[0, 2:].flip(0).tolist()
        grid = torch.Size(max(1, round(n * s)) for n, s in zip(grid, shares, strict=True))
    return [priors.aligned(tokens, grid) for tokens in priors.semantic]


class AuthorsCandle(Baseline):
    """CANDLE as its authors released it, and not candle's own implementation of the paper."""

    kind: Literal["authors-candle"] = "authors-candle"
    refiner_args: dict[str, JsonValue] | None = None
    """The arguments of their NAFNet, if the weights are from their joint training."""
    dino: bool = True
    size_multiple: PositiveInt | None = 1
    defined_in = "model.py:CANDLE"
    encoder: ClassVar = {"tokens": "last-normed"}
    procedure = replace(FOREIGN, min_side=8, encoder_size=(1024, 768))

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
        _check_width(self.args.get("dino_dim"), offered["token_width"])
        coarse = factory(**self.args)
        if self.refiner_args is None:
            return coarse
        refiner = self.user_code.import_beside("refine_nafnet.py:RefineNAFNet")
        return _CoarseThenRefine(coarse, refiner(**self.refiner_args))

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        """Their network drops the last rows and columns, to have sides that are multiples of 8.

        We fill those in from the input, changed by as much as the nearest restored pixels.
        """
        restored = network(image, torch.stack(_tokens_in_view(priors), 1))
        height, width = restored.shape[2:]
        rest = (0, image.shape[3] - width, 0, image.shape[2] - height)
        if not any(rest):
            return restored
        return image + F.pad(restored - image[..., :height, :width], rest, mode="replicate")


class _CoarseThenRefine(nn.Module):
    """The two parts have the names that they have in the authors' checkpoints."""

    def __init__(self, coarse: nn.Module, refine: nn.Module) -> None:
        super().__init__()
        self.coarse, self.refine = coarse, refine

    def forward(self, image: Tensor, tokens: Tensor) -> Tensor:
        return self.refine(self.coarse(image, tokens))


class _LightingRestoration(Baseline):
    """What DINOLight and OmniLight share. The procedure is that of their script for CL3AN."""

    dino: bool = True
    size_multiple: PositiveInt | None = 64
    encoder: ClassVar = {
        "name": "vit_base_patch14_reg4_dinov2.lvd142m",
        "layers": (2, 7, 12),
        "tokens": "last-normed",
    }

    @classmethod
    def read_settings(cls, shapes: Shapes) -> dict[str, Any]:
        return _as_arguments(
            channels=_size(shapes, "conv_in.weight"),
            dim_dino=_size(shapes, "ff_mid.conv_dino.1.weight", 1),
        )

    def create(self, factory: Any, **offered: Any) -> nn.Module:
        _check_width(self.args.get("dim_dino"), offered["token_width"])
        return factory(**asked_for(factory, {"dim_dino": offered["token_width"]}) | self.args)

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        *earlier, last = _tokens_in_view(priors)
        return network(image, torch.cat([last, *earlier], 1))


_CL3AN_TILES = Tiles(across=Sliding(448, overlap=264), down=Sliding(448, overlap=324))


class DINOLight(_LightingRestoration):
    kind: Literal["dinolight"] = "dinolight"
    defined_in = "model_DINOLight_amp.py:DINOLight_amp"
    procedure = replace(FOREIGN, size=(1920, 1440), tiles=_CL3AN_TILES)


class OmniLight(_LightingRestoration):
    """In eval mode, each tile gets the experts that all tiles of its batch chose."""

    kind: Literal["omnilight"] = "omnilight"
    output_index: int | None = 0
    defined_in = "model_OmniLight.py:OmniLight"
    procedure = replace(FOREIGN, size=(1920, 1440), tiles=replace(_CL3AN_TILES, batch=12))


_AnyBaseline = (
    IFBlend | RLN2 | PromptNorm | SFNet | HINet | MambaIR | AuthorsCandle | DINOLight | OmniLight
)
BaselineConfig = Annotated[_AnyBaseline, Field(discriminator="kind")]
BASELINES: dict[str, type[Baseline]] = {
    baseline.model_fields["kind"].default: baseline for baseline in get_args(_AnyBaseline)
}
