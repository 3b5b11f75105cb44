import json
import shutil
from pathlib import Path

import pytest

from candle_cli.errors import CandleError
from candle_cli.training.recipe_io import bundled_recipes, load_recipe
from candle_cli.training.schedule import schedule_stages
from tests.support import ROOT, TINY_RECIPE, start, write_pairs


@pytest.mark.parametrize(
    "path", [*bundled_recipes().values(), *ROOT.glob("weights/*.toml")], ids=lambda path: path.name
)
def test_every_shipped_recipe_loads(path):
    assert load_recipe(path).name == path.stem


def test_color_trains_each_part_in_the_papers_order_and_at_its_own_lr():
    """Section 3.3: larger and larger crops, then the refiner alone, then both parts gently."""
    *backbone, refiner, joint = schedule_stages(load_recipe("color"), 400)
    crops = [each.stage.crop for each in backbone]
    first_lrs = [max(map(each.lr, each.steps)) for each in backbone]
    assert crops == sorted(set(crops))
    assert first_lrs == sorted(set(first_lrs), reverse=True)
    assert [each.stage.trains for each in (*backbone, refiner, joint)] == [
        *["backbone"] * len(backbone),
        "refiner",
        "both",
    ]
    lrs = joint.lrs(joint.steps.start)
    assert lrs["backbone"] < lrs["refiner"] < min(first_lrs)


def test_white_is_the_backbone_training_of_color():
    white, color = load_recipe("white"), load_recipe("color")
    assert white.stages == tuple(stage for stage in color.stages if stage.trains == "backbone")
    assert (white.model.network, white.data) == (color.model.network, color.data)
    assert white.model.refiner is None


def test_the_recipe_color_may_be_spelled_colour():
    assert load_recipe("colour") == load_recipe("color")


def test_a_field_added_to_a_config_needs_no_other_edit(tmp_path):
    """A user edits a network in their clone, and then sets its new field from the command line."""
    shutil.copytree(ROOT / "candle_cli", "candle_cli", ignore=shutil.ignore_patterns("demo_pairs"))
    network = Path("candle_cli/models/candle/network.py")
    source = network.read_text(encoding="utf-8")
    source = source.replace("    sffb: bool = True\n", "    sffb: bool = True\n    gain: int = 1\n")
    network.write_text(source, encoding="utf-8")
    write_pairs("data", scenes=2)
    Path("tiny.toml").write_text(TINY_RECIPE)
    line = "train data -o run --recipe tiny.toml --set model.network.gain=3"
    process = start(line, PYTHONPATH=tmp_path)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert json.loads(Path("run/recipe.json").read_text())["model"]["network"]["gain"] == 3


def test_the_rate_follows_a_cosine_in_each_stage():
    _, second, third = schedule_stages(load_recipe("progressive"), 400)
    assert (second.steps.start, len(second.steps)) == (1200, 1000)
    assert second.lr(1200) == 5e-5
    assert second.lr(1700) == pytest.approx((5e-5 + 1e-6) / 2)
    assert third.lr(third.steps.start) == 2e-5


def test_set_reaches_stages_by_name_number_and_star():
    overrides = ["stages.*.batch=8", "stages.1.crop=384", "stages.joint.epochs=1"]
    recipe = load_recipe("color", [*overrides, r"model.encoder.file=C:\new\dino.pth"])
    assert {stage.batch for stage in recipe.stages} == {8}
    assert (recipe.stages[1].crop, recipe.stages[-1].epochs) == (384, 1)
    assert str(recipe.model.encoder.file) == r"C:\new\dino.pth"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.sim=1", r"loss.sim \(did you mean ssim"),
        ("model.network.guidance=dino", "model.network.guidance"),
        ("stages.last.crop=64", "crop256"),
        ("stages.crop768.crop=1024", "crop768 crops 1024"),
        ("stages.0.rate=1,5", "stages.0.rate"),
        ("stages.0.rate=nan", "stages.0.rate"),
        ("stages.0.steps=1000000000000", "less than or equal to 10000000000"),
        ("seed=99999999999999999999999", "seed"),
        ("model.network.widths=[32,64,128,1000000]", "4096"),
        ("model.refiner.width=100000", "8192"),
        ("optimizer={color=1,colour=1}", "one setting"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_named(override, message):
    with pytest.raises(CandleError, match=message):
        load_recipe("color", [override])


def test_a_recipe_as_notepad_saves_it_is_the_same():
    Path("a.toml").write_text(TINY_RECIPE)
    clean = load_recipe("a.toml")
    Path("a.toml").write_bytes(TINY_RECIPE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe("a.toml") == clean


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TINY_RECIPE.encode("utf-16"), "UTF-8"),
        (TINY_RECIPE.encode("utf-16-le"), "UTF-8"),
        (f"# café\n{TINY_RECIPE}".encode("cp1252"), "UTF-8"),
        (TINY_RECIPE.replace('"first"', "“first”").encode(), "curly quotes"),
        (b'[model.encoder]\nfile = "C:\\Users\\dino.pth"', "single quotes"),
        (b'[model.encoder]\nfile = "C:\\temp\\new.pth"', "single quotes"),
        (b'extends = "a.toml"', "extends itself"),
        (b"format_version = 2", "upgrade candle"),
    ],
)
def test_an_unreadable_recipe_names_the_cause(data, message):
    Path("a.toml").write_bytes(data)
    with pytest.raises(CandleError, match=message):
        load_recipe("a.toml")


def test_extends_changes_only_what_it_names():
    Path("a.toml").write_text('extends = "color"\n[model.network]\nsffb = false')
    recipe, base = load_recipe("a.toml"), load_recipe("color")
    assert recipe.stages == base.stages
    assert (recipe.model.network.sffb, recipe.model.network.bfacg) == (False, True)


def test_either_spelling_gives_the_same_recipe():
    stored = "[loss]\ncolour = 0.5\n[optimiser]\nclip = 1.0\n[data.relight]\ncoloured = 2\n"
    Path("a.toml").write_text(TINY_RECIPE + stored)
    expected = load_recipe("a.toml", ["stages.0.final_rate=1e-5"])
    other = stored.replace("colour", "color").replace("optimiser", "optimizer")
    Path("a.toml").write_text(TINY_RECIPE.replace("rate =", "lr =") + other)
    assert load_recipe("a.toml", ["stages.0.final_lr=1e-5"]) == expected


def test_another_kind_of_network_drops_the_settings_of_the_first():
    recipe = load_recipe("color", ["model.network.width=8", "model.network.kind=nafnet"])
    assert (recipe.model.network.kind, recipe.model.network.width) == ("nafnet", 8)
