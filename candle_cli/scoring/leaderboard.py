"""The NTIRE 2026 leaderboards, from Tables 7 and 8 of the CANDLE paper. No score here is ours."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from candle_cli.metrics.lookup import BUILT_IN, CHALLENGE_METRICS
from candle_cli.scoring.statistics import rank_sums, ranks

_METRICS = {name: BUILT_IN[name]() for name in CHALLENGE_METRICS}

WARNING = "The leaderboard was scored on other images, so this is a rough guide and not a rank."

# PSNR, SSIM, LPIPS and FID.
LEADERBOARDS = {
    "color": {
        "SNU-ISPL-B": (22.038, 0.7528, 0.1861, 82.013),
        "SNU-ISPL-A": (21.900, 0.7436, 0.2038, 86.654),
        "ACVLAB": (21.432, 0.7431, 0.1964, 88.200),
        "MiPorAlgo": (21.305, 0.6294, 0.2478, 92.900),
        "OUT_OF_MEMORY": (20.175, 0.6637, 0.3338, 124.439),
        "Amber": (17.863, 0.6812, 0.2835, 149.271),
        "IllumiBlend": (17.696, 0.6137, 0.3510, 184.043),
        "MMAINAF": (16.863, 0.5785, 0.3887, 187.681),
        "miketjc": (16.717, 0.5607, 0.4985, 183.655),
        "KLETech-CEVI": (11.935, 0.4475, 0.5688, 222.755),
    },
    "white": {
        "MILab_ALN": (26.680, 0.8728, 0.0832, 50.218),
        "ACVLAB": (24.875, 0.8639, 0.0892, 49.838),
        "OUT_OF_MEMORY": (25.416, 0.8604, 0.0938, 54.496),
        "USTC-Seer": (25.081, 0.8579, 0.0963, 56.705),
        "SNU-ISPL-B": (24.300, 0.8561, 0.1006, 51.883),
        "SNU-ISPL-A": (24.275, 0.8536, 0.0986, 54.169),
        "UniBlendNet": (24.742, 0.8505, 0.1052, 53.563),
        "GeoNorm": (20.562, 0.7869, 0.1431, 86.479),
        "KLETech-CEVI": (20.547, 0.7948, 0.1494, 87.033),
        "Light Tamers": (20.415, 0.7909, 0.1487, 90.221),
        "MiPorAlgo": (23.141, 0.7631, 0.1687, 59.441),
        "IllumiBlend": (19.885, 0.7802, 0.1537, 95.922),
        "NTR": (19.395, 0.7649, 0.1789, 104.246),
        "IVPPROJECT": (18.173, 0.7189, 0.2096, 114.230),
    },
}


def fidelity_ranks(rows: Sequence[Sequence[float]]) -> list[int]:
    """Rank entries by the sum of their four ranks. This rule is inferred from the tables."""
    named = [dict(zip(CHALLENGE_METRICS, row, strict=True)) for row in rows]
    return ranks(rank_sums(named, _METRICS.values()))


def placing(track: str, mean: Mapping[str, float]) -> dict[str, Any]:
    """The ranks of these scores as one more entry. The fidelity rank needs all four metrics."""
    track = track.replace("colour", "color")
    ours = [mean.get(name, math.nan) for name in CHALLENGE_METRICS]
    rows = [*LEADERBOARDS[track].values(), ours]
    our_ranks = {}
    for (name, metric), column in zip(_METRICS.items(), zip(*rows, strict=True), strict=True):
        rank = ranks(column, higher_is_better=metric.higher_is_better)[-1]
        our_ranks[name] = None if math.isnan(column[-1]) else rank
    return {
        "name": track,
        "entries": len(rows),
        "ranks": our_ranks,
        "fidelity": fidelity_ranks(rows)[-1] if all(our_ranks.values()) else None,
        "warning": WARNING,
    }


def _ordinal(rank: int) -> str:
    """`1st` or `12th`. No leaderboard has more than 20 entries."""
    return {1: "1st", 2: "2nd", 3: "3rd"}.get(rank, f"{rank}th")


def describe_placing(place: Mapping[str, Any]) -> str:
    found = {_METRICS[name].title: rank for name, rank in place["ranks"].items()}
    each = [f"{_ordinal(rank)} in {title}" for title, rank in found.items() if rank]
    overall = place["fidelity"]
    each += [f"{_ordinal(overall)} in fidelity" if overall else "fidelity needs all four metrics"]
    entries = f"{place['entries']} entries on the 2026 {place['name']} track"
    return f"Rank among {entries}: {', '.join(each)}. {WARNING}"
