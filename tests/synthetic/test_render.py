"""The renderer, its stored shading, and the miniature of each track."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from candle_cli.data.dataset import find_data_set
from candle_cli.imaging.color import to_linear
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image
from candle_cli.storage.hashing import file_hash
from candle_cli.synthetic.camera import white_level
from candle_cli.synthetic.captures import Capture, find_captures
from candle_cli.synthetic.lamps import LightMix
from candle_cli.synthetic.painting import paint
from candle_cli.synthetic.render.cutouts import read_cutout
from candle_cli.synthetic.render.meshes import read_mesh
from candle_cli.synthetic.render.shapes import box
from candle_cli.synthetic.render.tabletop import Lamp, Tabletop
from candle_cli.synthetic.render.tracing import trace
from candle_cli.synthetic.scenes import photograph
from candle_cli.synthetic.shading import Shading, decode_light
from candle_cli.synthetic.synth import LIGHTS
from candle_cli.training.relit import RelitSource
from tests.support import write_photos

STORED = Path(__file__).parents[1] / "fixtures/v2/shading.npz"
PRINTS = np.full((1, 4, 4, 3), 128, np.uint8)
# A square on the ground. Its texture's top row lies at y = 1.
SQUARE_OBJ = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt .1 .1\nvt .9 .1\nvt .9 .9\nvt .1 .9\n"
SQUARE_OBJ += "f 1/1 2/2 3/3\nf 1/1 3/3 4/4\n"


@pytest.fixture
def objects():
    pytest.importorskip("mitsuba")
    texture = np.zeros((8, 8, 3), np.uint8)
    texture[:4, :, 0] = texture[4:, :, 2] = 255
    write_image(Path("objects/card.png"), texture)
    Path("objects/card.obj").write_text(SQUARE_OBJ)
    return Path("objects")


def from_above(mesh_, lamp, side=64):
    """A view of x and y from -1 to 1, from so far that it has no perspective."""
    table = box([1, 1, 0.001]).placed(40, 0, 0, -0.04)
    scene = Tabletop([table, table, mesh_], np.array([0, -0.01, 40]), np.zeros(3), [lamp])
    return trace(scene, PRINTS, side, 1, np.random.default_rng(0))


def hashes(folder):
    return {path.relative_to(folder): file_hash(path) for path in Path(folder).rglob("*.png")}


def test_a_cube_casts_a_shadow_as_long_as_it_is_high_at_45_degrees(objects):
    cube = box([1, 1, 1]).placed(0.5, 0.25, 0)
    shading = from_above(cube, Lamp(np.array([100.0, 0, 100]), 0))
    assert np.flatnonzero(shading.diffuse[0, 32] == 0).tolist() == list(range(16, 32))
    assert np.flatnonzero(shading.label[32] == 2).tolist() == list(range(32, 48))
    gt = paint(shading, PRINTS, (64, 64), np.random.default_rng(0), natural=True).gt
    assert gt[32, 16:26].mean() > 0.8 * gt[32, :8].mean()


def test_a_lamp_obeys_the_cosine_and_inverse_square_laws(objects):
    away = box([1, 1, 1]).placed(0.1, 5, 5)
    light = decode_light(from_above(away, Lamp(np.array([0, 0, 3.0]), 0)).diffuse[0])
    assert light[0, 0] / light[32, 32] == pytest.approx((9 / 11) ** 1.5, abs=0.03)


def test_a_mesh_wears_its_texture_the_right_way_up(objects):
    card = read_mesh(objects / "card.obj").placed(2, 0, 0, 0.1)
    albedo = from_above(card, Lamp(np.array([0, 0, 3.0]), 0), 16).albedo
    assert (albedo[2, 8].tolist(), albedo[13, 8].tolist()) == ([255, 0, 0], [0, 0, 255])


def write_disc(path):
    """A disc on white, red above and blue below, with a white highlight."""
    rows, columns = np.ogrid[:200, :200]
    image = np.full((200, 200, 3), 255, np.uint8)
    image[np.hypot(rows - 100, columns - 100) < 90] = (0, 0, 200)
    image[:100][image[:100, :, 0] == 0] = (200, 0, 0)
    image[60:66, 60:66] = 255
    write_image(Path(path), image)
    return Path(path)


def test_a_cut_out_disc_becomes_an_upright_ball_without_its_background(objects):
    ball = read_cutout(write_disc("disc.png"), 1).placed(2, 0, 0)
    np.testing.assert_allclose(np.ptp(ball.points, axis=0), 2, atol=0.15)
    shading = from_above(ball, Lamp(np.array([0, 0, 3.0]), 0), 32)
    assert (shading.label == 2).mean() == pytest.approx(np.pi / 4, abs=0.05)
    assert (shading.albedo[4, 16].tolist(), shading.albedo[27, 16, 2]) == ([200, 0, 0], 200)
    assert (shading.albedo.min(2) > 100).sum() <= 2  # Only the highlight.


def test_cutouts_and_backdrops_reach_the_scene_and_a_plain_photo_is_no_cutout(candle, objects):
    write_disc("things/disc.png")
    write_image(Path("wood/oak.png"), np.full((8, 8, 3), (150, 100, 50), np.uint8))
    write_photos("photos", ["a.png"])
    candle("render photos --cutouts things --backdrops wood -o out --count 3 --size 16")
    scenes = [Shading.read(path) for path in Path("out/shading").iterdir()]
    assert all((scene.prints[0] == (150, 100, 50)).all() for scene in scenes)
    assert any(scene.scanned.any() for scene in scenes)
    error = candle("render photos --cutouts photos -o bad --count 3 --size 16", code=1).err
    assert "a.png shows no object on a white background" in error


@pytest.mark.parametrize("text", ["", "not a mesh", "v 0 0 0\nf 1 1 1\n", "v 0 0 0\nf 1 2 3\n"])
@pytest.mark.parametrize("name", ["bad.obj", "bad.ply"])
def test_a_damaged_mesh_is_named(candle, objects, name, text):
    Path("bad").mkdir()
    Path("bad", name).write_text(text)
    assert name in candle("render bad -o out --count 3 --size 16", code=1).err


def test_photos_alone_still_give_shots_that_synth_can_light(candle, objects):
    write_photos("photos", ["a.png", "b.jpg"])
    assert candle("render photos -o renders --count 2 --size 24 --json").json["lamps"] == 5
    first, last = (read_image(Path(f"renders/input/00000_{lamp}.png")) for lamp in (0, 4))
    assert (first.shape, first.dtype) == ((24, 24, 3), np.uint16)
    assert (first != last).any()
    assert candle("synth renders -o made --count 4 --json").json["material"] == {"shots": 2}
    assert len({file_hash(path) for path in Path("made/gt").iterdir()}) == 4  # Painted anew.


def test_a_smaller_count_leaves_what_a_fresh_run_would(candle, objects):
    for folder, count in (("used", 3), ("used", 1), ("fresh", 1)):
        candle(f"render objects -o {folder} --count {count} --size 16")
    assert hashes("used") == hashes("fresh")
    assert [path.name for path in Path("used/shading").iterdir()] == ["00000.npz"]


def test_the_miniature_is_fixed_by_its_seed_and_holds_scenes_out(candle, objects):
    for folder in ("mini", "again"):
        candle(f"render objects -o {folder} --miniature --count 4 --size 16 --seed 3")
    assert hashes("mini") == hashes("again")
    saturations = {}
    for track in ("color", "white"):
        found = find_data_set(Path("mini", track))
        gts = {
            split: {file_hash(pair.gt) for pair in pairs} for split, pairs in found.splits.items()
        }
        assert {split: len(own) for split, own in gts.items()} == {
            "train": 2,
            "val": 1,
            "test": 1,
        }
        assert len(set().union(*gts.values())) == 4
        assert found.synthetic
        assert find_data_set(Path("mini", track, "val")).synthetic
        inputs = np.array([read_image(pair.input) for pair in found.splits["train"]])
        saturations[track] = np.ptp(inputs, axis=-1).mean()
    assert saturations["color"] > 1.5 * saturations["white"]


def test_without_llvm_it_says_so_and_renders_the_same_scene(candle, objects):
    line = "render objects --count 1 --size 16 --samples 1 -o"
    candle(line, "fast")
    ran = subprocess.run(
        [sys.executable, "-m", "candle_cli", *line.split(), "slow", "--json"],
        env=os.environ | {"DRJIT_LIBLLVM_PATH": str(Path("missing.so").resolve())},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "install LLVM" in ran.stderr
    assert json.loads(ran.stdout)["count"] == 1
    fast, slow = (Shading.read(Path(name, "shading/00000.npz")) for name in ("fast", "slow"))
    assert (fast.label == slow.label).mean() > 0.98
    assert (fast.diffuse == slow.diffuse).mean() > 0.95


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 40))
def test_stored_shading_takes_any_paint_at_any_size(seed, width, height):
    shading, rng = Shading.read(STORED), np.random.default_rng(seed)
    with np.errstate(invalid="raise", divide="raise"):
        scene = paint(shading, shading.prints, (width, height), rng)
        image = photograph(scene, LightMix(sunlit=0.3).draw(rng), rng)
    assert image.shape == scene.gt.shape == (height, width, 3)
    assert scene.gt.min() >= 0


def test_away_from_objects_a_shadow_is_black_without_ambient_light_and_grey_with_it():
    shading, white = Shading.read(STORED), np.ones((1, 3), np.float32)
    shading = replace(shading, label=np.zeros_like(shading.label))
    scene = paint(shading, shading.prints, shading.label.shape[::-1], np.random.default_rng(0))
    in_shadow = (decode_light(shading.diffuse[0]) == 0) & (scene.gt.min(2) > 0.05)
    dark, filled = (
        scene.under_lamps([0], white, fill, np.random.default_rng(0)) / (scene.gt + 1e-6)
        for fill in (0.002, 0.1)
    )
    assert np.median(dark[in_shadow]) < 0.015
    assert np.median(filled[in_shadow]) > 0.1


def test_a_red_object_casts_a_red_glow_on_the_table_near_it():
    shading, white = Shading.read(STORED), np.ones((1, 3), np.float32)
    label = np.zeros_like(shading.label)
    label[:, : label.shape[1] // 4] = 2
    shading = replace(shading, label=label, diffuse=np.full_like(shading.diffuse, 255))
    scene = paint(shading, shading.prints, (48, 48), np.random.default_rng(0))
    albedo = np.full((48, 48, 3), 0.8, np.float32)
    albedo[:, :12, 1:] = 0
    scene = replace(scene, albedo=albedo, gloss=0 * scene.gloss, sheen=0.0)
    lit = scene.under_lamps([0], white, 0, np.random.default_rng(0))
    redness = np.median(lit[:, 12:, 0] / lit[:, 12:, 1], 0)
    assert redness[0] > 1.005
    assert redness[-1] == pytest.approx(1, abs=1e-4)


def test_a_sheen_has_the_colour_of_the_lamp_and_stays_out_of_its_shadows():
    shading, lamp = Shading.read(STORED), np.array([[0.2, 0.5, 1]], np.float32)
    scene = paint(shading, shading.prints, shading.label.shape[::-1], np.random.default_rng(0))
    matt, varnished = (
        replace(scene, sheen=sheen).under_lamps([0], lamp, 0.1, np.random.default_rng(0))
        for sheen in (0.0, 0.2)
    )
    added, in_shadow = varnished - matt, decode_light(shading.diffuse[0]) == 0
    assert added[~in_shadow].mean() > 0.01
    assert not added[in_shadow].any()
    np.testing.assert_allclose(added, added[..., 2:] * lamp, atol=1e-5)


def test_in_a_light_tent_the_ground_truth_has_less_shading():
    shading = Shading.read(STORED)
    scene = paint(shading, shading.prints, (48, 48), np.random.default_rng(0))
    scene = replace(scene, gloss=0 * scene.gloss)
    is_bright = scene.albedo > 0.1
    usual, flat = ((each.gt / scene.albedo)[is_bright] for each in (scene, scene.in_light_tent()))
    assert flat.std() < 0.7 * usual.std()
    assert usual.mean() < flat.mean() <= 1


def test_some_well_lit_scenes_are_one_strong_colour_all_over():
    shading, filled = Shading.read(STORED), 0
    for seed in range(100):
        scene = paint(shading, shading.prints, (24, 24), np.random.default_rng(seed))
        pixels = scene.gt.reshape(-1, 3)
        colours = pixels / np.linalg.norm(pixels, axis=1, keepdims=True)
        typical = np.median(colours, 0)
        filled += typical.min() < 0.1 and np.mean(colours @ typical > 0.98) > 0.95
    assert 2 <= filled <= 15


def test_under_coloured_lamps_a_render_has_a_cameras_exposure_and_not_one_fixed_level():
    source = RelitSource([Capture("table", STORED, shading=STORED)], (24, 24), LIGHTS["coloured"])
    pairs = [source.crop(0, 24, np.random.default_rng(seed)) for seed in range(60)]
    levels = np.array([white_level(to_linear(pair.gt)) for pair in pairs])
    assert 0.7 < np.median(levels) < 0.8
    assert np.quantile(levels, 0.2) == pytest.approx(0.7, abs=0.005)  # Dim scenes are raised.
    assert np.mean(levels > 0.75) > 0.3
    assert np.mean(abs(levels - 0.8) < 0.005) < 0.2


def test_training_repaints_a_render_and_still_reads_one_without_shading(candle, objects):
    candle("render objects -o renders --count 1 --size 24")

    def chromaticities(image):
        light = to_linear(image).reshape(-1, 3) + 1e-3
        return light / light.sum(1, keepdims=True)

    stored = KDTree(chromaticities(read_image(Path("renders/gt/00000.png"))))

    def colours():
        """How far the samples' colours are from the nearest in the stored ground truth."""
        source = RelitSource(find_captures(Path("renders")), (16, 16), LightMix())
        gts = [source.crop(0, 16, np.random.default_rng(seed)).gt for seed in range(20)]
        return np.mean([stored.query(chromaticities(gt))[0] for gt in gts])

    repainted = colours()
    shading = Path("renders/shading/00000.npz")
    shading.write_bytes(shading.read_bytes()[:300])
    assert "00000.npz is damaged" in candle("synth renders -o made", code=1).err
    shading.unlink()
    assert repainted > 2 * colours()
