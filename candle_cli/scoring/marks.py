"""What must be said wherever a source's scores appear, and the refusal of trained-on images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from candle_cli.data.leakage import find_leakage
from candle_cli.data.pairs import Pair
from candle_cli.doubts import describe, refuse
from candle_cli.errors import counted, name_some
from candle_cli.imaging.files import ImageFile
from candle_cli.storage.records import Lineage


class History(NamedTuple):
    """What the origin of some results means for their scores."""

    trained_on: int
    """The number of scored images whose ground truth was trained on."""
    marks: list[str]


def check_history(label: str, lineage: Lineage, gts: Sequence[Pair | ImageFile]) -> History:
    """Refuse images that were trained on. A benchmark's own overlap is only marked."""
    leaked, overlap = find_leakage(lineage.trained_on, gts, lineage.test_overlap)
    count = len(leaked | overlap)
    seen = f"{count} of the {counted(len(gts), 'ground truth image')}"
    marks = describe(lineage.allowed)
    if leaked:
        names = name_some((gts[index].name for index in sorted(leaked)), 3)
        refuse(
            "trained-on",
            f"{label} has trained on {seen}: {names}; score it on images that it has not seen",
        )
        marks.insert(0, f"Has trained on {seen}, so its scores are too good.")
    elif overlap:
        marks.insert(0, f"Has trained on {seen}, since the benchmark's own splits overlap.")
    return History(count, marks)


def marked(label: str, marks: Sequence[str]) -> str:
    return f"{label} †" if marks else label


def footnotes(rows: Iterable[tuple[str, Sequence[str]]], overridden: Sequence[str]) -> list[str]:
    """A line for each mark, with the labels that have it, and for each check overridden now."""
    labels = defaultdict(list)
    for label, marks in rows:
        for mark in marks:
            labels[mark].append(label)
    return [
        *(f"† {', '.join(each)}: {mark}" for mark, each in labels.items()),
        *describe(overridden),
    ]
