"""Networks whose code is not candle's: the user's own, and those that spandrel knows."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, Literal, Self

import torch.nn.functional as F
from pydantic import Field, JsonValue, PositiveInt, PrivateAttr
from torch import Tensor, nn

from candle_cli.errors import CandleError, first_line
from candle_cli.models.contract import declared_needs, priors_argument
from candle_cli.models.priors import Priors
from candle_cli.runtime.code_roots import ImportedFiles
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import (
    UserCode,
    find_code,
    quietly,
    split_reference,
    user_code_errors,
)


class OwnNetwork(Settings):
    """The user's own network. Nothing is imported until `with_code` names the trusted code."""

    kind: str
    """FILE.py:NAME or package.module:NAME: an `nn.Module` class, or a function that returns one."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    dino: bool = False
    geometry: Literal["depth", "normals", "none"] = "none"
    """By default, `dino` and `geometry` come from the class's `uses_dino` and `uses_geometry`."""
    output_index: int | None = None
    """Which of the returned tensors is the restored image, if several have the input's shape."""
    size_multiple: PositiveInt | None = None
    """By default, the class's own. If it has none, `try_network` finds it."""
    main_file: str = ""
    files: dict[str, str] = Field(default_factory=dict)
    """The hash of `main_file`, which defines the network, and of each file that it imports.

    Their names are paths from the root. candle fills in both fields.
    """

    _code: UserCode | None = PrivateAttr(None)

    # A subclass for a published network overrides these four.

    @property
    def reference(self) -> str:
        return self.kind

    def needs(self, factory: Any) -> dict[str, Any]:
        """The values of the fields that the user has not set."""
        return declared_needs(factory)

    def create(self, factory: Any, token_width: int) -> nn.Module:
        arguments: dict[str, Any] = dict(self.args)
        if self.dino and "token_width" in inspect.signature(factory).parameters:
            arguments["token_width"] = token_width
        return factory(**arguments)

    def call(self, network: nn.Module, image: Tensor, priors: Priors) -> Any:
        return network(image, priors) if priors_argument(network) else network(image)

    def with_code(self, code: Sequence[str]) -> Self:
        """Import the network from the matching file in `code`, and record that code's hashes."""
        found = find_code(self.reference, code, self.main_file, self.files)
        given = self.model_dump(exclude_unset=True)
        bound = self.parse(self.needs(self._factory(found)) | given, self.kind)
        bound._code = found
        return bound.with_imported_files()

    def with_imported_files(self) -> Self:
        recorded = {"main_file": self.user_code.main_file, "files": self.code_files().hashes}
        return self.model_copy(update=recorded)

    @property
    def user_code(self) -> UserCode:
        """What `with_code` found. Before that, this raises the error that asks for --code."""
        return self._code or find_code(self.reference, ())

    @property
    def code(self) -> tuple[str, ...]:
        """The value of --code that holds the network."""
        return (self._code.given,) if self._code else ()

    def code_files(self) -> ImportedFiles:
        return self.user_code.files(also=self.files)

    def _factory(self, code: UserCode) -> Any:
        name = split_reference(self.reference)[1]
        factory = code.get(name)
        # The checkpoint chooses the name and the arguments. So that it cannot call an imported
        # function such as `os.system`, a function must be defined in the user's own code.
        is_own = f"{getattr(factory, '__module__', '')}.".startswith(f"{code.load().__name__}.")
        if not is_own and not (isinstance(factory, type) and issubclass(factory, nn.Module)):
            raise CandleError(
                f"{code.source}:{name} is neither an nn.Module nor a function defined there"
            )
        return factory

    def build(self, token_width: int, weights: object = None) -> nn.Module:
        factory = self._factory(self.user_code)
        failure = f"cannot build {self.kind} from model.network.args"
        with user_code_errors(failure), quietly():
            network = self.create(factory, token_width)
        if not isinstance(network, nn.Module):
            raise CandleError(f"{self.kind} gave a {type(network).__name__}, not an nn.Module")
        return network

    def misnamed_priors(self, network: nn.Module | None = None) -> str | None:
        """A remark, if `forward` gets the priors in an argument that may be meant for a mask."""
        name = priors_argument(self._factory(self.user_code) if network is None else network)
        if name in (None, "priors") or self.reference != self.kind:
            return None
        return (
            f"{self.kind} takes a second argument, {name}, and candle passes its priors (DINO "
            "features) there. It cannot pass a mask or a second image. If the network does not "
            f"need {name}, give it a default; if it wants the priors, rename it to priors"
        )


# One characteristic key of each network in spandrel-extra-arches. With these, an error message can
# name the network when that package is not installed.
_EXTRA_ARCHITECTURES = {
    "Restormer": "encoder_level1.0.attn.qkv_dwconv.weight",
    "MPRNet": "stage1_encoder.encoder_level1.0.CA.conv_du.0.weight",
    "MIRNet2": "body.0.body.0.dau_top.gcnet.conv_mask.weight",
}


class SpandrelConfig(Settings):
    """A network from spandrel. It needs weights to start from, which give its sizes."""

    kind: Literal["spandrel"] = "spandrel"
    architecture: str = ""

    dino: ClassVar[bool] = False
    geometry: ClassVar[str] = "none"

    def build(self, token_width: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
        """`weights` are those of a whole `Model`."""
        if not weights:
            raise CandleError("a spandrel network starts from its weights; name them with --init")
        prefix = "backbone.network."
        inner = {
            key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)
        }
        return SpandrelNetwork(load_descriptor(inner))


@cache
@quietly()
def _spandrel() -> Any:
    try:
        import spandrel
    except ImportError as error:
        raise CandleError(
            "a network other than candle's own or DenseSR needs spandrel; "
            'pip install ".[third-party]"'
        ) from error
    # This package is not a dependency because of its licences, but it is used if it is installed.
    with suppress(ImportError):
        import spandrel_extra_arches

        spandrel_extra_arches.install(ignore_duplicates=True)
    return spandrel


def detect_architecture(weights: Mapping[str, Tensor]) -> str | None:
    """The name of the architecture that has these keys."""
    for support in _spandrel().MAIN_REGISTRY.architectures("detection"):
        if support.detect(weights):
            return str(support.architecture.id)
    return next((name for name, key in _EXTRA_ARCHITECTURES.items() if key in weights), None)


def load_descriptor(weights: Mapping[str, Tensor]) -> Any:
    """spandrel's `ImageModelDescriptor` of a network from RGB to RGB, with `weights` loaded."""
    spandrel, name = _spandrel(), detect_architecture(weights)
    if name is None:
        raise CandleError("spandrel knows no network with these weights")
    if name not in spandrel.MAIN_REGISTRY:
        raise CandleError(
            f"{name} needs pip install spandrel-extra-arches. candle does not install that "
            "package, because its networks have non-commercial or copyleft licences"
        )
    try:
        with quietly():
            descriptor = spandrel.MAIN_REGISTRY[name].architecture.load(dict(weights))
    except Exception as error:  # Each architecture fails in its own way.
        detail = " ".join(str(error).split()[:30]) or first_line(error)
        raise CandleError(f"the weights look like {name}'s, but do not fit it: {detail}") from error
    shape = (descriptor.scale, descriptor.input_channels, descriptor.output_channels)
    if not isinstance(descriptor, spandrel.ImageModelDescriptor) or shape != (1, 3, 3):
        raise CandleError(
            f"this {name} is not a network from RGB to RGB of the same size: it has a scale of "
            f"{shape[0]}, {shape[1]} channels in and {shape[2]} out"
        )
    return descriptor


class SpandrelNetwork(nn.Module):
    """Calls the network as its descriptor does, but with gradients and without a clamp."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.network = descriptor.model
        self._call, self._sizes = descriptor._call_fn, descriptor.size_requirements

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        pad_x, pad_y = self._sizes.get_padding(width, height)
        right, down = min(pad_x, width - 1), min(pad_y, height - 1)  # The limit of reflection.
        padded = F.pad(image, (0, right, 0, down), mode="reflect")
        padded = F.pad(padded, (0, pad_x - right, 0, pad_y - down), mode="replicate")
        return self._call(self.network, padded)[..., :height, :width]
