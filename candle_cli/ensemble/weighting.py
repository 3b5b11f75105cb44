"""A blend for the members that the user named: from given weights, or from a file."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from candle_cli.ensemble.blend import Blend
from candle_cli.ensemble.members import weights_hash
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.progress import Progress


def blend_of(names: Sequence[str], weights: Sequence[Sequence[float]], **facts: Any) -> Blend:
    entries = [
        {"name": name, "weights_sha256": weights_hash(name), "weights": shares}
        for name, shares in zip(names, weights, strict=True)
    ]
    return Blend.parse({"members": entries, **facts}, "--weight")


def saved_blend(path: Path, names: Sequence[str], progress: Progress) -> Blend:
    """Folders are named differently for validation and test, so members go by their order."""
    blend = Blend.read(path)
    order = ", ".join(saved.name for saved in blend.members)
    if len(blend.members) != len(names):
        raise CandleError(f"{path} is for {counted(len(blend.members), 'member')}: {order}")
    hashes = [weights_hash(name) or "" for name in names]
    saved_hashes = [saved.weights_sha256 or "" for saved in blend.members]
    saved_names = [PurePath(saved.name).name for saved in blend.members]
    for before, now in ((saved_hashes, hashes), (saved_names, [PurePath(n).name for n in names])):
        if before != now and sorted(before) == sorted(now):
            raise CandleError(f"the members are in another order than in {path}: {order}")
    pairs = zip(names, saved_hashes, hashes, strict=True)
    if others := [name for name, before, now in pairs if before and now and before != now]:
        progress.notice(f"{path} was fitted for other weights than those of {name_some(others)}")
    if blend.size is None and blend.matrix.shape[1] > 1:
        progress.notice(
            f"{path} gives no size, so its bands are counted in pixels; "
            "at another size than it was made for, fit it again or add its size"
        )
    return blend
