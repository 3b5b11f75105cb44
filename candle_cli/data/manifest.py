"""The index of a prepared data set."""

from pathlib import Path

from candle_cli.data.pairs import Pair
from candle_cli.runtime.schema import Settings, Stored

MANIFEST = "candle-data.json"
SYNTHETIC_MARK = "candle-synth.json"
"""Left by `candle synth` and `candle render`: training on their output uses extra data."""
SYNTHETIC_SHEET = "contact-sheet.png"


class Entry(Settings):
    """A pair, with paths relative to the prepared folder."""

    name: str
    scene: str
    input: str
    truth: str
    depth: str | None = None
    normal: str | None = None

    def pair(self, root: Path) -> Pair:
        depth, normal = (root / name if name else None for name in (self.depth, self.normal))
        return Pair(
            self.name, self.scene, root / self.input, root / self.truth, depth, normal, is_copy=True
        )


class Manifest(Stored):
    size: tuple[int, int]
    synthetic: bool = False
    splits: dict[str, list[Entry]]

    def pairs(self, root: Path) -> dict[str, list[Pair]]:
        return {
            split: [entry.pair(root) for entry in entries] for split, entries in self.splits.items()
        }
