"""Which files pair, and in which split and scene. Only names matter, so the files hold text."""

import random
import shutil
import tempfile
from itertools import product
from pathlib import Path

import pytest

from candle_cli.data.dataset import find_data_set
from candle_cli.data.explicit import PairList, Patterns
from candle_cli.data.matching import match_ground_truth, match_versions, select_role
from candle_cli.doubts import allowing, overridden
from candle_cli.errors import CandleError
from candle_cli.imaging.files import list_images


def touch(*patterns, root="set", numbers=(1, 10, 11)):
    for name in (pattern.format(n) for pattern in patterns for n in numbers):
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(name)
    return Path(root)


def pairs_of(data_set, split="train"):
    return {
        pair.name: pair.gt.relative_to(data_set.root).as_posix()
        for pair in data_set.splits.get(split, ())
    }


def expected(image, gt, numbers=(1, 10, 11)):
    return {image.format(n): gt.format(n) for n in numbers}


def scenes(data_set):
    groups = {}
    for pair in data_set.splits["train"]:
        groups.setdefault(pair.scene, []).append(pair.name)
    return sorted(groups.values())


@pytest.mark.parametrize(
    ("image", "gt", "split"),
    [
        ("our485/low/{}.png", "our485/high/{}.png", "train"),
        ("eval15/low/{}.png", "eval15/high/{}.png", "test"),
        (
            "Real_captured/Train/Low/low{:05}.png",
            "Real_captured/Train/Normal/normal{:05}.png",
            "train",
        ),
        ("Synthetic/Test/Low/r0{}ft.png", "Synthetic/Test/Normal/r0{}ft.png", "test"),
        ("shadow/_MG_{}.jpg", "shadow_free/_MG_{}_no_shadow.jpg", "train"),
        ("SRD_test/shadow/a{}.jpg", "SRD_test/shadow_free/a{}_free.jpg", "test"),
        ("train_A/{}-1.png", "train_C_fixed_ours/{}-1.png", "train"),
        ("test/test_A/{}-1.png", "test/test_C_fixed_official/{}-1.png", "test"),
        ("lq/{:04}x1.png", "hq/{:04}.png", "train"),
        ("DIV2K_valid_LR_bicubic/X4/{:04}x4.png", "DIV2K_valid_HR/{:04}.png", "val"),
        ("train_input/{}.png", "train_gt/{}.png", "train"),
        ("Testing Set/Input Images/{}.png", "Testing Set/Ground Truth/{}.png", "test"),
        ("input/val/{}.png", "gt/val/{}.png", "val"),
        ("training_data/test_set/input/{}.png", "training_data/test_set/gt/{}.png", "test"),
        ("{}-hazy.png", "{}-clean.png", "train"),
        ("input_{}.png", "gt_{}.png", "train"),
        ("room{}/input.png", "room{}/gt.png", "train"),
        ("input/room{}/a.png", "gt/room{}.png", "train"),
        # Words of the table that name no role here.
        ("shadow/{}_in.png", "shadow/{}_gt.png", "train"),
        ("input/low/{}.png", "gt/low/{}.png", "train"),
        ("input/{}_high.png", "gt/{}_high.png", "train"),
        ("clean/input/{}.png", "clean/gt/{}.png", "train"),
        ("input/test_tube/{}.png", "gt/test_tube/{}.png", "train"),
        ("input/raw/{}.png", "gt/edited/{}.png", "train"),
    ],
)
def test_the_fields_layouts_pair(image, gt, split):
    found = find_data_set(touch(image, gt))
    assert pairs_of(found, split) == expected(image, gt)
    assert (list(found.splits), found.orphans) == ([split], [])
    assert len({pair.scene for pair in found.splits[split]}) == 3


def test_a_certain_name_outranks_a_likely_one_which_is_named():
    found = find_data_set(touch("train_A/{}.png", "train_C/{}.png", "train_C_fixed_ours/{}.png"))
    assert pairs_of(found) == expected("train_A/{}.png", "train_C/{}.png")
    assert "train_C_fixed_ours/1.png" in found.notes[0]


def test_normal_holds_maps_where_there_is_a_gt():
    found = find_data_set(touch("low/{}.png", "high/{}.png", "normal/{}.png"))
    assert pairs_of(found) == expected("low/{}.png", "high/{}.png")
    assert found.splits["train"][0].normal == Path("set/normal/1.png")


def test_two_equal_gts_are_an_error():
    with pytest.raises(CandleError, match=r"any of .*hq/1.png"):
        find_data_set(touch("low/{}.png", "high/{}.png", "hq/{}.png"))


def test_numbered_shots_in_numbered_folders_pair_by_folder_or_not_at_all():
    root = touch("input/{}/1.png", "input/{}/10.png", "gt/{}.png")
    assert pairs_of(find_data_set(root))["input/11/1.png"] == "gt/11.png"
    with pytest.raises(CandleError, match="by its name or by its folder's"):
        find_data_set(touch("input/{}/11.png"))


def test_a_scene_may_be_called_like_a_role():
    root = touch("input/{}_1.png", "gt/{}.png", numbers=("1", "2", "low"))
    assert pairs_of(find_data_set(root))["input/low_1.png"] == "gt/low.png"


def test_two_photos_with_telling_names_are_no_data_set():
    touch("tide_low.jpg", "tide_high.jpg")
    with pytest.raises(CandleError, match="no pairs"):
        find_data_set(touch("{}.jpg", numbers=range(9)))


def test_no_pairs_shows_names_and_both_remedies():
    with pytest.raises(CandleError, match=r"p1_1.jpg, p1_n.jpg.*--input-pattern.*--pairs"):
        find_data_set(touch("p{}_1.jpg", "p{}_n.jpg", numbers=(1, 2)))


@pytest.mark.parametrize(
    "form", ["{role}/{room}/{{}}.png", "{room}/{role}/{{}}.png", "train/{room}/{{}}_{role}.png"]
)
def test_scene_folders_are_scenes_and_no_pair_crosses_them(form):
    rooms = ("desk", "hall", "kitchen", "sofa")
    root = touch(*(form.format(role=role, room=room) for role in ("input", "gt") for room in rooms))
    for room in rooms[:3]:
        (root / form.format(role="gt", room=room).format(10)).unlink()
    found = find_data_set(root)
    assert [len(names) for names in scenes(found)] == [2, 2, 2, 3]
    assert len(found.orphans) == 3


def test_a_few_large_folders_are_collections():
    halves = (f"{part}/{role}/{{}}.png" for part in "ab" for role in ("input", "gt"))
    found = find_data_set(touch(*halves, numbers=range(60)))
    assert len(scenes(found)) == 120
    assert "taken as training data, though not named so: a, b" in found.notes


@pytest.mark.parametrize(
    ("folders", "trained", "unknown"),
    [
        (["training_set", "testing_set"], ["training_set"], []),
        (["train", "extra"], ["train"], ["extra"]),
        (["mine", "test"], ["mine"], []),
        (["first", "second", "val"], [], ["first", "second"]),
        (["public/Train", "public/Test", "mine"], ["mine", "public/Train"], []),
        (["bus", "car", "ship", "train", "van"], ["bus", "car", "ship", "train", "van"], []),
    ],
)
def test_a_split_of_unknown_role_is_named_and_not_trained_on(folders, trained, unknown):
    found = find_data_set(
        touch(*(f"{f}/{role}/{{}}.png" for f in folders for role in ("input", "gt")))
    )
    assert sorted({name.partition("/input")[0] for name in pairs_of(found)}) == trained
    notes = " ".join(note for note in found.notes if "unknown" in note)
    assert [folder for folder in folders if str(Path("set", folder, "input")) in notes] == unknown


def test_an_input_that_lost_its_gt_takes_no_other():
    root = touch("input/{}.png", "input/{}_2.png", "gt/{}.png", "gt/{}_2.png")
    (root / "gt/10_2.png").unlink()
    assert find_data_set(root).orphans == [root / "input/10_2.png"]


@pytest.mark.parametrize(
    ("result", "beside"),
    [
        ("{}_out.png", ["{}_in.png", "{}_gt.png"]),
        ("{}_MyNet.png", ["{}_lq.png", "{}_gt.png"]),
        ("{}_MyNet.png", ["{}_in.png"]),
        ("{}.png", ["{}_gt.png"]),
        ("{}_restored.png", ["{}.png"]),
        ("{}_in_out.png", ["{}_in.png"]),
        ("{}_fake_B.png", ["{}_real_A.png", "{}_real_B.png"]),
        ("output_{}.png", ["input_{}.png", "target_{}.png"]),
        ("results/{}.png", ["input/{}.png", "gt/{}.png"]),
        ("mynet/{}.png", ["low/{}.png", "high/{}.png"]),
        ("{}/pred.png", ["{}/input.png", "{}/gt.png"]),
    ],
)
def test_results_are_told_from_the_copies_beside_them(result, beside):
    images = select_role("result", list_images(touch(result, *beside)))
    gts = match_ground_truth(images, touch("{}.png", root="gt"))
    found = {p.name.as_posix(): t.name.as_posix() for p, t in zip(images, gts, strict=True)}
    assert found == expected(result, "{}.png")


@pytest.mark.parametrize(
    "names", [["{}_low.png", "{}_high.png"], ["black_out.png", "black.png", "{}.png"]]
)
def test_results_whose_names_only_sound_like_roles_all_count(names):
    images = select_role("result", list_images(touch(*names)))
    with allowing("inputs-as-gt"):
        gts = match_ground_truth(images, touch(*names, root="gt"))
        assert bool(overridden()) == ("{}_low.png" in names)  # LOL names its pairs like this.
    assert [gt.name for gt in gts] == [p.name for p in list_images(Path("set"))]


def test_a_copy_of_the_gt_is_never_scored():
    images = select_role("result", list_images(touch("{}_lq.png", "{}_hq.png")))
    with pytest.raises(CandleError, match="an input and its ground truth"):
        match_ground_truth(images, touch("{}.png", root="gt"))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("{}_MyNet.png", "{}.png"),
        ("{}.png", "{}_Other_v2.png"),
        ("{}_MyNet.png", "{}_Other.png"),
        ("7_{}_IN_MyNet.png", "7/7_{}_IN.png"),
        ("{}_5000.png", "{}_10000.png"),
        ("{}_out.png", "{}_in.png"),
    ],
)
def test_runs_pair_whatever_their_tags(ours, theirs):
    images, others = list_images(touch(ours)), list_images(touch(theirs, root="b"))
    alike = match_versions(images, others, Path("b"))
    found = {p.name.as_posix(): o.name.as_posix() for p, o in zip(images, alike, strict=True)}
    assert found == expected(ours, theirs)


def test_another_shot_of_the_scene_is_not_the_same_image():
    ours, theirs = list_images(touch("{}_1.png")), list_images(touch("{}_2.png", root="b"))
    with pytest.raises(CandleError, match="lacks 3 images"):
        match_versions(ours, theirs, Path("b"))


@pytest.mark.parametrize(
    ("patterns", "inputs", "gt"),
    [
        (("p{scene}_1.jpg", "p{scene}_n.jpg"), ["p{}_1.jpg"], "p{}_n.jpg"),
        (("P{scene}_*.JPG", "p{scene}_n.*"), ["p{}_1.jpg", "p{}_2_b.jpg"], "p{}_n.png"),
        (("{scene}_a.png", "{scene}.png"), ["my_room{}_a.png"], "my_room{}.png"),
        (
            ("{scene}\\*.png", "./{scene}/{scene} (0).png"),
            ["{}/a.png", "{}/b.png"],
            "{0}/{0} (0).png",
        ),
        (("a/*.png", "b/*.png"), ["a/{}.png"], "b/{}.png"),
        (("a{scene}-*.png", "b{scene}-*.png"), ["a{}-0900.png"], "b{}-0915.png"),
        (("**/a{scene}.png", "**/b{scene}.png"), ["x/y/a{}.png"], "x/y/b{}.png"),
    ],
)
def test_patterns_pair(patterns, inputs, gt):
    found = find_data_set(touch(*inputs, gt), finder=Patterns(*patterns))
    assert pairs_of(found) == {k: v for image in inputs for k, v in expected(image, gt).items()}
    assert len(scenes(found)) == 3


@pytest.mark.parametrize(
    ("patterns", "words"),
    [
        (("q{scene}_1.jpg", "p{scene}_n.jpg"), "fits the pattern q.*holds p10_1.jpg"),
        (("p{id}_1.jpg", "p{id}_n.jpg"), "holds {id}"),
        (("p{scene}_1.jpg", "p*_n.jpg"), "both patterns"),
        (("p1_1.jpg", "p1_n.jpg"), "Quote it"),
        (("*" + "a*" * 30, "*b"), "at most 4"),
    ],
)
def test_a_faulty_pattern_is_explained(patterns, words):
    with pytest.raises(CandleError, match=words):
        find_data_set(touch("p{}_1.jpg", "p{}_n.jpg"), finder=Patterns(*patterns))


LIST = """\
input,gt,scene,split
é/a1.png,b1.png,x,train
é/a10.png,b10.png,x,train
é/a11.png,b11.png,y,val
"""


def listed(text):
    Path("pairs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return find_data_set(touch("é/a{}.png", "b{}.png"), finder=PairList(Path("pairs.csv")))


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        "\ufeff" + LIST.replace("\n", "\r\n"),
        "sep=;\n" + LIST.replace(",", ";"),
        LIST.replace(",", "\t"),
        "My pairs,,,\n,,,\n" + LIST.replace("\n", ",\n") + ",,,,\n\n",
        LIST.replace(",", " , ").replace("é/", "e\u0301\\").upper(),
        LIST.replace("gt", "Ground Truth").replace("val", "Validation"),
        LIST + LIST,
        LIST.replace("val", "\uff56\uff41\uff4c").replace("gt", "\uff47\uff54"),  # Full width.
    ],
)
def test_a_list_of_pairs_is_read_as_spreadsheets_save_it(text):
    found = listed(text)
    assert pairs_of(found) == expected("é/a{}.png", "b{}.png", (1, 10))
    assert pairs_of(found, "val") == {"é/a11.png": "b11.png"}
    assert (len(scenes(found)), found.notes) == (1, [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LIST.replace("b10", "b99"), "line 3: no image at set.b99.png"),
        (LIST.replace("b10.png", ""), "line 3 has no gt"),
        (LIST.replace("y,val", "y,"), "line 4 has no split"),
        (LIST.replace("a10", "a1"), "line 3 and line 2 disagree"),
        (LIST.partition("\n")[2], "needs a header"),
        (LIST.encode("utf-16"), "not UTF-8"),
        ("input,gt\n", "lists no pairs"),
    ],
)
def test_a_faulty_list_names_its_line(text, words):
    with pytest.raises(CandleError, match=words):
        listed(text)


def test_a_list_trains_on_no_unknown_split_and_no_held_out_scene():
    found = listed(LIST.replace("b10.png,x,train", "b10.png,x,later"))
    assert list(pairs_of(found)) == ["é/a1.png"]
    assert "later" in found.notes[0]
    assert list(pairs_of(listed(LIST.replace("b10.png,x", "b10.png,y")))) == ["é/a1.png"]


ROLE_FOLDERS = [
    ("input", "gt"),
    ("Low", "Normal"),
    ("lq", "HQ"),
    ("IN_CR", "GT"),
    ("a", "b"),
    ("", ""),
]
AFFIXES = [
    *[("{}", "{}")] * 3,
    *[("{}_in", "{}_gt"), ("{}", "{}_no_shadow"), ("low{}", "normal{}"), ("{}x2", "{}")],
    *[("{}_1", "{}_n"), ("{}_MyNet", "{}"), ("{}_IN", "{}"), ("input_{}", "gt_{}")],
]
# No scene is named like another's shot: `hall_2_10` beside a lone `gt/hall_2` is a valid pair.
SCENE_NAMES = ["1", "2", "10", "11", "hall", "hall_7", "Café", "train", "IMG"]


SHAPES = [
    "{split}/{role}/{scene}/{name}",
    "{split}/{scene}/{role}/{name}",
    "{role}/{split}/{scene}/{name}",
    "{split}/{role}/{name}",
]


def random_layout(rng):
    """Map each file to its side (0: input, 1: ground truth) and to the view that it shows."""
    folders, affixes, shape = map(rng.choice, (ROLE_FOLDERS, AFFIXES, SHAPES))
    stems = ["{shot}", "{shot:03}", "{scene}_{shot}", "{scene}-{shot}"]
    stem = rng.choice(stems if "{scene}" in shape else stems[2:])
    splits = rng.choice([[""], ["Train", "test_set"], ["train", "odd"]])
    shots = list(product(splits, SCENE_NAMES, [1, 2, 10]))
    files = {}
    for split, scene, shot in rng.sample(shots, rng.randint(3, 14)):
        for side in rng.choice([(0, 1)] * 4 + [(0,), (1,)]):
            name = affixes[side].format(stem.format(scene=scene, shot=shot))
            path = shape.format(split=split, role=folders[side], scene=scene, name=name)
            path = "/".join(filter(None, path.split("/"))) + rng.choice([".png", ".JPG"])
            files[path] = (side, f"{split} {scene} {shot}")
    return files


def found_pairs(files):
    """The (split, input, ground truth) of each pair. A refused folder has none."""
    root = Path(tempfile.mkdtemp(dir="."))
    for name, (_, identity) in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(identity)
    try:
        found = find_data_set(root)
    except CandleError:
        return []
    finally:
        shutil.rmtree(root)
    return [(split, *pair) for split in found.splits for pair in pairs_of(found, split).items()]


def test_random_layouts_with_gaps_never_pair_wrongly_and_most_of_them_pair():
    counts = []
    for seed in range(200):
        files = random_layout(random.Random(seed))
        pairs = found_pairs(files)
        for split, image, gt in pairs:
            assert (files[image], files[gt][0]) == ((0, files[gt][1]), 1), seed
            assert split != "train" or not files[image][1].startswith("test_set"), seed
        counts.append(len(pairs))
    # Some layouts, such as `a/` beside `b/`, have no role in any name, and must be refused.
    assert sum(map(bool, counts)) >= 120
