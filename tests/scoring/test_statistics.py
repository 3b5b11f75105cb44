import pytest

from candle_cli.metrics.lookup import Psnr
from candle_cli.scoring.leaderboard import LEADERBOARDS, fidelity_ranks
from candle_cli.scoring.scorer import Scores
from candle_cli.scoring.statistics import Variant, compare


def variant(name, *seeds):
    """Each seed is a list with the PSNR of each image."""
    scores = [Scores({"psnr": sum(seed) / len(seed)}, {"psnr": seed}) for seed in seeds]
    return Variant(name, [f"{name}{n}" for n in range(len(seeds))], scores)


def gap(first, second, scenes):
    return compare(first, second, [Psnr()], [str(scene) for scene in scenes]).gaps["psnr"]


def test_the_bootstrap_draws_scenes_and_not_images():
    runs = variant("a", [1.0] * 20 + [1.2] * 20 + [-1.0] * 20), variant("b", [0] * 60)
    by_scene, by_image = gap(*runs, [n // 20 for n in range(60)]), gap(*runs, range(60))
    assert (by_scene.mean, by_scene.higher, by_scene.lower) == (pytest.approx(0.4), 40, 20)
    assert by_scene.low < 0 < by_image.low


PUBLISHED_FIDELITY = {
    "color": {"SNU-ISPL-B": 1, "SNU-ISPL-A": 2, "ACVLAB": 3, "MiPorAlgo": 4, "OUT_OF_MEMORY": 5}
    | {"Amber": 6, "IllumiBlend": 7, "MMAINAF": 8, "miketjc": 9, "KLETech-CEVI": 10},
    "white": {"MILab_ALN": 1, "ACVLAB": 2, "OUT_OF_MEMORY": 3, "USTC-Seer": 4, "SNU-ISPL-B": 5}
    | {"SNU-ISPL-A": 6, "UniBlendNet": 7, "GeoNorm": 8, "KLETech-CEVI": 9, "Light Tamers": 10}
    | {"MiPorAlgo": 11, "IllumiBlend": 12, "NTR": 13, "IVPPROJECT": 14},
}


@pytest.mark.parametrize("track", LEADERBOARDS)
def test_the_rank_rule_gives_the_published_column(track):
    ranks = fidelity_ranks(list(LEADERBOARDS[track].values()))
    assert len(ranks) - len(set(ranks)) <= 2
    for team, rank in zip(LEADERBOARDS[track], ranks, strict=True):
        assert rank <= PUBLISHED_FIDELITY[track][team] < rank + ranks.count(rank)
