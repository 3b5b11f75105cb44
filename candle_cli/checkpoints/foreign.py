"""Reading other projects' weights: into a given module, or as a network that candle knows."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from candle_cli.checkpoints.published_densesr import from_densesr, is_densesr
from candle_cli.errors import CandleError, name_some
from candle_cli.models.config import ModelConfig
from candle_cli.models.external import (
    SpandrelConfig,
    SpandrelNetwork,
    detect_architecture,
    load_descriptor,
)
from candle_cli.runtime.progress import Progress
from candle_cli.storage.torch_files import StateDict, by_prefix, read_weights, state_dicts

_Place = tuple[str, str]
"""Where a network lies in a file: the path of keys to its state dict, and its keys' prefix."""

# The keys under which training scripts save a state dict, in order of preference.
_USUAL_KEYS = (
    "model_state_dict",
    "state_dict",
    "params_ema",
    "params-ema",
    "params",
    "model",
    "net",
)

FOREIGN_TILE = 256
"""A file does not say what its network was trained on. Most use crops of about this size."""

_LOSS_KEY = re.compile(r"\w*(loss|lpips|criterion|metric)\w*\.", re.IGNORECASE)
"""A Lightning module saves the weights of its losses beside the parts of its network."""


class ForeignFile:
    """The state dicts in a file that another project wrote. No code in the file is ever run.

    `key` is the place of the network in a file that holds several, as the messages spell it.
    """

    def __init__(self, path: Path, progress: Progress, key: str | None = None) -> None:
        self.path, self._progress = path, progress
        saved = read_weights(path)
        if {"format_version", "run", "learner"} <= saved.keys():
            last = path.with_name("last.safetensors")
            raise CandleError(f"{path}: this is a run's resume state; its weights are in {last}")
        self._candidates = {
            (place, prefix): weights
            for place, table in state_dicts(saved)
            for prefix, weights in by_prefix(table)
        }
        if not self._candidates:
            raise CandleError(
                f"{path}: it holds no state dict. Anything more than tensors is skipped, and "
                "never run"
            )
        if key:
            self._keep_only(key)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor, under its key with and without each prefix."""
        tables = self._candidates.values()
        return {key: tuple(value.shape) for table in tables for key, value in table.items()}

    def as_known_network(self) -> tuple[ModelConfig, StateDict]:
        """Recognise DenseSR, or a network that spandrel knows."""
        with self._naming_the_file():
            for is_known, convert in (
                (is_densesr, from_densesr),
                (detect_architecture, from_spandrel),
            ):
                if found := self._outermost(is_known):
                    chosen = _choose(found)
                    self._note_the_rest(chosen, found)
                    _check_finite(self._candidates[chosen])
                    return convert(self._candidates[chosen])
            largest: StateDict = max(self._candidates.values(), key=len)
            keys = name_some(largest, 2)
            raise CandleError(
                f"it holds no network that candle or spandrel knows (its keys are {keys}).\n"
                f"Name its class: candle import {self.path} -o FILE.safetensors --network "
                "FILE.py:CLASS. In Python, load the weights and call candle_cli.load(module)"
            )

    def load_into(
        self, module: nn.Module, remedy: str, is_skipped: Callable[[str], bool] = lambda key: False
    ) -> None:
        """Find the state dict that fits `module`, and load it strictly, or fail with `remedy`."""
        own = module.state_dict()

        def fit(weights: StateDict) -> tuple[int, int]:
            shared = own.keys() & weights.keys()
            return len(shared), -len(_wrong_shapes(own, weights))

        best = max(map(fit, self._candidates.values()))
        found = self._outermost(lambda weights: fit(weights) == best)
        with self._naming_the_file():
            # If nothing fits, the message is about the largest state dict.
            chosen = (
                _choose(found) if best[0] else max(found, key=lambda at: len(self._candidates[at]))
            )
            wanted = {k: v for k, v in self._candidates[chosen].items() if not is_skipped(k)}
            skipped = {key: value for key, value in own.items() if is_skipped(key)}
            if problems := "; ".join(_load(module, wanted | skipped)):
                name = type(module).__name__
                raise CandleError(f"its weights do not fit {name}: {problems}. {remedy}")
            _check_finite(module.state_dict(), parameters=dict(module.named_parameters()))
        self._note_the_rest(chosen, found)

    def _keep_only(self, key: str) -> None:
        inside = re.compile(re.escape(key.rstrip("./")) + "([./]|$)")
        kept = {
            at: weights for at, weights in self._candidates.items() if inside.match(_place_name(at))
        }
        if not kept:
            places = map(_place_name, self._outermost(bool))
            raise CandleError(f"{self.path} has no weights under {key}, only {name_some(places)}")
        self._candidates = kept

    def _outermost(self, is_wanted: Callable[[StateDict], object]) -> list[_Place]:
        found: list[_Place] = []
        for (place, prefix), weights in self._candidates.items():
            is_inside = any(place == where and prefix.startswith(outer) for where, outer in found)
            if not is_inside and is_wanted(weights):
                found.append((place, prefix))
        return found

    def _note_the_rest(self, chosen: _Place, found: list[_Place]) -> None:
        """The file may hold a larger network, of which only this part was taken."""
        place, prefix = chosen
        beside = self._candidates.get((place, ""), {})
        left_out = [_place_name(other) for other in found if other != chosen]
        parts = (
            key.split(".")[: prefix.count(".")] for key in beside if not key.startswith(prefix)
        )
        left_out += [_place_name((place, ".".join(part))) for part in parts]
        if left_out:
            rest = name_some(dict.fromkeys(left_out), 3)
            self._progress.notice(f"{self.path}: took {_place_name(chosen)}, and left out {rest}")

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except CandleError as error:
            raise CandleError(f"{self.path}: {error}") from error


def _check_finite(weights: StateDict, parameters: Container[str] = ()) -> None:
    """Refuse NaN anywhere, and infinity in a parameter. A mask may well hold infinities."""
    for key, value in weights.items():
        if not isinstance(value, Tensor) or not value.is_floating_point():
            continue
        is_parameter = key in parameters or key.endswith(("weight", "bias"))
        if value.isnan().any() or (is_parameter and value.isinf().any()):
            raise CandleError(
                f"{key} holds NaN or infinite values, so its training had diverged; use an "
                "earlier checkpoint"
            )


def _wrong_shapes(own: StateDict, weights: StateDict) -> list[str]:
    shared = (key for key in own if key in weights and not nn.parameter.is_lazy(own[key]))
    return [key for key in shared if own[key].shape != weights[key].shape]


def _load(module: nn.Module, weights: StateDict) -> list[str]:
    """Load the weights, and return a phrase for each way in which they do not fit."""
    own, problems = module.state_dict(), []
    if wrong := _wrong_shapes(own, weights):
        saved, built = (tuple(table[wrong[0]].shape) for table in (weights, own))
        problems.append(f"{wrong[0]} has the shape {saved} in the file, and {built} in the network")
    # torch itself decides what is missing, since it converts the keys of its older releases.
    fitting = {key: value for key, value in weights.items() if key not in wrong}
    missing, unexpected = module.load_state_dict(fitting, strict=False)
    if missing := [key for key in missing if key not in wrong]:
        problems.append(f"the file lacks {name_some(missing, 2)}")
    if unexpected := [key for key in unexpected if not _LOSS_KEY.match(key)]:
        problems.append(f"the network lacks {name_some(unexpected, 2)}")
    return problems


def _choose(networks: list[_Place]) -> _Place:
    """Prefer a network under one of the usual keys. Among several there, prefer the EMA."""
    usual = ([each for each in networks if each[0] == place] for place in _USUAL_KEYS)
    networks = next(filter(None, usual), networks)
    emas = [each for each in networks if "ema" in _place_name(each).lower()]
    if len(emas or networks) > 1:
        raise CandleError(
            f"it holds several networks ({name_some(map(_place_name, networks))}); "
            "choose one with candle import --key NAME"
        )
    return (emas or networks)[0]


def _place_name(parts: Iterable[str]) -> str:
    return "/".join(filter(None, parts)).rstrip(".") or "the top level"


def from_spandrel(saved: StateDict) -> tuple[ModelConfig, StateDict]:
    """The network runs at each image's own size, as its authors run it."""
    descriptor = load_descriptor(saved)
    weights = SpandrelNetwork(descriptor).state_dict(prefix="backbone.")
    network = SpandrelConfig(architecture=descriptor.architecture.id)
    return ModelConfig(network=network, working_size="native", tile=FOREIGN_TILE), weights
