"""All that is needed to rebuild a model, apart from its weights."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Discriminator, PositiveInt, Tag, field_validator, model_validator
from torch import Tensor

from candle_cli.encoders.depth import DepthConfig
from candle_cli.encoders.dino import Encoder, EncoderConfig
from candle_cli.imaging.sizes import Size
from candle_cli.models.baselines import BASELINES, BaselineConfig
from candle_cli.models.candle.network import CandleConfig
from candle_cli.models.densesr import DenseSRConfig
from candle_cli.models.external import OwnNetwork, SpandrelConfig
from candle_cli.models.members import Member, collecting
from candle_cli.models.model import Model
from candle_cli.models.nafnet import NafNetConfig
from candle_cli.models.parts import ModelPart, own_parts_in, with_own_parts
from candle_cli.models.procedure import Procedure
from candle_cli.runtime.code_roots import merged_files
from candle_cli.runtime.settings import Settings, unset_by
from candle_cli.runtime.user_code import is_reference

MAX_WORKING_SIDE = 16_384
DEFAULT_WORKING_SIZE = (1024, 768)


def _kind_of(network: Any, default: str = "candle") -> str:
    is_table = isinstance(network, dict)
    kind = network.get("kind", default) if is_table else getattr(network, "kind", "")
    if str(kind) in BASELINES:
        return "baseline"
    return "custom" if is_reference(str(kind)) else str(kind)


NetworkConfig = Annotated[
    Annotated[CandleConfig, Tag("candle")]
    | Annotated[DenseSRConfig, Tag("densesr")]
    | Annotated[NafNetConfig, Tag("nafnet")]
    | Annotated[SpandrelConfig, Tag("spandrel")]
    | Annotated[BaselineConfig, Tag("baseline")]
    | Annotated[OwnNetwork, Tag("custom")],
    Discriminator(
        _kind_of,
        custom_error_type="kind",
        custom_error_message="its kind must be candle, densesr, nafnet, spandrel or FILE.py:NAME",
    ),
]

RefinerConfig = Annotated[
    Annotated[NafNetConfig, Tag("nafnet")] | Annotated[OwnNetwork, Tag("custom")],
    Discriminator(
        lambda refiner: _kind_of(refiner, "nafnet"),
        custom_error_type="kind",
        custom_error_message="its kind must be nafnet or FILE.py:NAME",
    ),
]


class ModelConfig(Settings):
    network: NetworkConfig = CandleConfig()
    refiner: Annotated[RefinerConfig | None, unset_by(False)] = None
    encoder: EncoderConfig = EncoderConfig()
    depth: DepthConfig = DepthConfig()
    working_size: tuple[PositiveInt, PositiveInt] | Literal["native"] = DEFAULT_WORKING_SIZE
    """Training resizes images to this size, and inference downscales them to the same area.

    With `native`, the network sees images as they are.
    """
    tile: PositiveInt = 512
    """The default tile: the crop size that the model was trained on."""
    tta: Literal["none", "shifts"] = "none"
    """The default test-time augmentation."""
    members: tuple[Member | None, ...] = ()
    """The checkpoints that the user's code takes in. `try_model` finds them."""

    @field_validator("working_size", mode="before")
    @classmethod
    def _check_word(cls, size: Any) -> Any:
        if isinstance(size, str) and size != "native":
            raise ValueError('write it like [1024, 768], or write "native"')
        return size

    @model_validator(mode="before")
    @classmethod
    def _give_a_baseline_its_encoder(cls, table: Any) -> Any:
        if isinstance(table, dict) and isinstance(encoder := table.get("encoder", {}), dict):
            network = table.get("network")
            kind = (
                network.get("kind") if isinstance(network, dict) else getattr(network, "kind", "")
            )
            if baseline := BASELINES.get(str(kind)):
                return table | {"encoder": {**baseline.encoder, **encoder}}
        return table

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        takes_four = self.network.dino and not isinstance(self.network, OwnNetwork)
        if takes_four and isinstance(self.encoder.layers, tuple) and len(self.encoder.layers) != 4:
            raise ValueError(f"encoder.layers must list four layers for {self.network.kind}")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if not all(16 <= side <= MAX_WORKING_SIDE for side in self.resize_to or ()):
            raise ValueError(f"working_size must be 16 to {MAX_WORKING_SIDE:,} pixels a side")
        return self

    @property
    def networks(self) -> dict[str, Any]:
        """The settings of each network, by its name in a `Model`."""
        return {"backbone": self.network} | ({"refiner": self.refiner} if self.refiner else {})

    @property
    def procedure(self) -> Procedure:
        return self.network.procedure

    @property
    def normals_order(self) -> str:
        return getattr(self.network, "normals_order", "xyz")

    @property
    def only_shrinks(self) -> bool:
        """Whether the working size is that of a baseline's authors. No image is enlarged to it."""
        return self.working_size == self.procedure.size

    @property
    def resize_to(self) -> Size | None:
        """The working size, or None if it is native."""
        return None if self.working_size == "native" else self.working_size

    @property
    def uses_encoder(self) -> bool:
        return any(network.dino for network in self.networks.values())

    @property
    def geometry(self) -> str:
        """The maps that guide the model: depth, normals or none."""
        kinds = [network.geometry for network in self.networks.values()]
        return next((kind for kind in ("depth", "normals") if kind in kinds), "none")

    @property
    def is_foreign(self) -> bool:
        """Whether a part is the user's or spandrel's, so that candle can assume nothing."""
        return bool(self.own_parts) or self.network.kind == "spandrel"

    @property
    def used_depth(self) -> DepthConfig | None:
        return self.depth if self.geometry == "depth" else None

    def load_encoder(self) -> Encoder | None:
        return Encoder.load(self.encoder) if self.uses_encoder else None

    def meta_encoder(self) -> Encoder | None:
        """The encoder's architecture on the meta device, to count its cost without weights."""
        with torch.device("meta"):
            # Some timm releases make DINOv3's position periods on the CPU, whatever the default.
            return Encoder.untrained(self.encoder).to("meta") if self.uses_encoder else None

    @property
    def own_parts(self) -> dict[str, ModelPart]:
        """Those of `network`, `guidance` and `refiner` whose code is the user's."""
        return own_parts_in(self)

    @property
    def code_hashes(self) -> dict[str, str]:
        """The hash of each file of the user's parts, by its name."""
        return merged_files({key: part.files for key, part in self.own_parts.items()})

    def with_code(self, code: Sequence[str]) -> Self:
        """Let the user's parts import their classes from these files or modules."""
        return with_own_parts(self, lambda part: part.with_code(code))

    def build(self, encoder: Encoder | None, weights: Mapping[str, Tensor] | None = None) -> Model:
        """Build the model. If `weights` are given, the caller goes on to load them.

        A spandrel network reads its sizes from them, and `members` then need no files.
        """
        width = encoder.width if encoder else 0
        with collecting(() if weights is None else self.members) as members:
            built = {name: each.build(width, weights) for name, each in self.networks.items()}
        runners = {name: each.runner(built[name]) for name, each in self.networks.items()}
        model = Model(built["backbone"], built.get("refiner"), runners)
        model.members = members.saved_with(model)
        return model
