"""Opening whatever `--weights` names: a bundled model, one of our files, or someone else's."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.bundled import find_weights
from candle_cli.checkpoints.checkpoint import Checkpoint, ForeignCheckpointError
from candle_cli.checkpoints.convert import from_densesr, from_spandrel, is_densesr
from candle_cli.errors import CandleError, name_some
from candle_cli.models import third_party
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.state_dicts import StateDict, by_prefix, state_dicts
from candle_cli.storage.weight_files import read_weights

# Where training scripts keep the network to use, in order of preference.
_USUAL_PLACES = (
    "model_state_dict",
    "state_dict",
    "params_ema",
    "params-ema",
    "params",
    "model",
    "net",
)


def open_checkpoint(
    name: str | Path | None,
    encoder_weights: Path | None = None,
    depth_model: str | None = None,
    code: Sequence[str] = (),
    progress: Progress = SILENT,
) -> Checkpoint:
    """The file's content decides how it is read. Only the `code` that is named here is run."""
    path = find_weights(name)
    try:
        checkpoint = Checkpoint.read(path)
    except ForeignCheckpointError:
        saved = read_weights(path)
        try:
            checkpoint = _convert(saved, path, progress)
        except CandleError as error:
            raise CandleError(f"{path}: {error}") from error
    return checkpoint.relocated(encoder_weights, depth_model, code, progress)


def _convert(saved: dict[str, Any], path: Path, progress: Progress) -> Checkpoint:
    if {"format_version", "run", "learner"} <= saved.keys():
        last = path.with_name("last.safetensors")
        raise CandleError(f"this is a run's resume state; its weights are in {last}")
    tables = dict(state_dicts(saved))
    if not tables:
        raise CandleError(
            "it holds no state dict. Anything more than tensors is skipped, and never run"
        )
    convert, found = from_densesr, _networks(tables, is_densesr)
    if not found:
        convert, found = from_spandrel, _networks(tables, third_party.detect)
    if not found:
        largest = max(tables.values(), key=len)
        keys = name_some(largest, 2)
        raise CandleError(
            f"it holds no network that candle or spandrel knows (its keys are {keys}).\n"
            "For your own, load the weights into the module, and call candle_cli.load(module)"
        )
    place, prefix = chosen = _choose(list(found))
    # A network with a known one inside must not silently run as that part alone.
    left = [_label(other) for other in found if other != chosen]
    left += [_label((place, key)) for key in tables[place] if not key.startswith(prefix)]
    if left:
        progress.notice(f"{path}: took {_label(chosen)}, and left out {name_some(left, 3)}")
    return convert(found[chosen])


def _networks(
    tables: dict[str, StateDict], is_known: Callable[[StateDict], object]
) -> dict[tuple[str, str], StateDict]:
    """Each known network, by its table's place in the file and the prefix of its keys."""
    found: dict[tuple[str, str], StateDict] = {}
    for place, table in tables.items():
        for prefix, weights in by_prefix(table):
            is_inside = any(place == where and prefix.startswith(outer) for where, outer in found)
            if not is_inside and is_known(weights):
                found[place, prefix] = weights
    return found


def _choose(networks: list[tuple[str, str]]) -> tuple[str, str]:
    """The one in the usual place, and of several there, the moving average."""
    usual = ([each for each in networks if each[0] == place] for place in _USUAL_PLACES)
    networks = next(filter(None, usual), networks)
    averaged = [each for each in networks if "ema" in _label(each).lower()]
    if len(averaged or networks) > 1:
        raise CandleError(
            f"it holds several networks ({name_some(map(_label, networks))}); "
            "save the one that you want in a file of its own"
        )
    return (averaged or networks)[0]


def _label(parts: Iterable[str]) -> str:
    return "/".join(filter(None, parts)).rstrip(".") or "the top level"
