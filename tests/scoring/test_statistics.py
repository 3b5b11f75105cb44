import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from candle_cli.metrics.lookup import Psnr
from candle_cli.scoring.leaderboard import LEADERBOARDS, fidelity_ranks
from candle_cli.scoring.statistics import mean_and_std, paired_gap, ranks, seed_margin


def gap(first, second, scenes, margin=0):
    return paired_gap(first, second, [str(scene) for scene in scenes], Psnr(), margin)


def test_ties_share_a_rank_and_nan_comes_after_infinity():
    assert ranks([20, np.nan, np.inf, 20, -np.inf], higher_is_better=True) == [2, 5, 1, 2, 4]


def test_the_bootstrap_draws_scenes_and_not_images():
    runs = [1.0] * 20 + [1.2] * 20 + [-1.0] * 20, [0] * 60
    by_scene, by_image = gap(*runs, [n // 20 for n in range(60)]), gap(*runs, range(60))
    assert (by_scene.mean, by_scene.higher, by_scene.lower) == (pytest.approx(0.4), 40, 20)
    assert by_scene.low < 0 < by_image.low


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(2, 4))
def test_with_equal_scenes_the_interval_is_students_over_the_seeds(seed, first_count, second_count):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(21, 0.5, first_count), rng.normal(20, 0.5, second_count)
    margin = seed_margin(first.tolist(), second.tolist(), is_paired=False)
    found = gap([first.mean()] * 6, [second.mean()] * 6, range(6), margin)
    test = stats.ttest_ind(first, second)
    assert (found.low, found.high) == pytest.approx(tuple(test.confidence_interval()))
    assert (found.verdict == "within noise") == (test.pvalue > 0.05)
    assert mean_and_std(second.tolist())[1] == pytest.approx(second.std(ddof=1))


@given(st.integers(0, 1000), st.integers(2, 18))
def test_several_comparisons_get_bonferronis_level(seed, count):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(21, 0.5, 3).tolist(), rng.normal(20, 0.5, 3).tolist()
    low, high = stats.ttest_ind(first, second).confidence_interval(1 - 0.05 / count)
    margin = seed_margin(first, second, is_paired=False, comparisons=count)
    assert margin == pytest.approx((high - low) / 2)


def test_with_many_scenes_the_corrected_interval_is_students():
    gaps = np.random.default_rng(0).normal(1, 1, 200)
    found = paired_gap(gaps, [0] * 200, list(map(str, range(200))), Psnr(), comparisons=10)
    expected = stats.ttest_1samp(gaps, 0).confidence_interval(0.995)
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.01)


def test_the_same_checkpoints_with_other_settings_are_paired_by_seed():
    first, second = [20.11, 22.1, 24.12], [20.0, 22.0, 24.0]
    low, high = stats.ttest_rel(first, second).confidence_interval()
    assert seed_margin(first, second, is_paired=True) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(("scenes", "verdict"), [(5, "unknown"), (6, "better")])
def test_a_verdict_needs_six_scenes(scenes, verdict):
    runs = [21.0] * 30, [20.0] * 30
    assert gap(*runs, [n % scenes for n in range(30)]).verdict == verdict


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
