"""The field's names for inputs, truths, results and splits. To teach candle a name, add it here.

Each entry is a regular expression for a name in lower case, with `_` between its words.
"""

CERTAIN_FOLDERS = {
    "input": r"inputs?|in|in_cr|in_sh|origin|lq|(train|test)_a",
    "truth": r"gts?|targets?|truth|ground_?truth|shadow_free|(train|test)_c",
    "other": r"masks?|(train|test)_b",
    "depth": r"depths?",
    "normal": r"normals?",
}
"""Folders that have their role wherever they lie."""

CERTAIN_ENDINGS = {"input": r"(sh_|cr_)?in|input", "truth": r"gt|target"}
"""Last words that give a file its role, as in `0_in.png`."""

LIKELY_WORDS = {
    "input": (
        r"inputs?|in|inp|origin|lq|lr|low|low_?light|dark|shadows?|shadowed|blur|blurry|blurred"
        r"|hazy|haze|noisy|rain|rainy|degraded|source|src|real_a"
    ),
    "truth": (
        r"gts?|targets?|truths?|ground_?truths?|hq|hr|high|normal_?light|sharp|clean|clear"
        r"|no_?rain|shadow_?free|free|no_?shadow|non_?shadow|ref|references?|real_b"
        r"|(train|test)_c_fixed(_ours|_official)?"
    ),
    "result": (
        r"outs?|outputs?|results?|res|preds?|predictions?|predicted|restored|enhanced|generated"
        r"|deshadowed|denoised|deblurred|dehazed|derained|sr|rlt|fake|fake_b"
    ),
    "other": r"(shadow_?)?masks?|matte|depths?|normals?",
}
"""Words of a folder's or a file's name that could also name a scene. They give a role only beside
another role, and yield to a certain name."""

TRUTH_BESIDE = {"normal": "low"}
"""LOL-v2's `Normal` is the truth of `Low`. Anywhere else it holds normal maps."""

DISTINCT_INPUTS = {"in_cr", "in_sh"}
"""CL3AN's two folders of inputs, between which names repeat."""

SPLITS = {
    "train": r"train(ing)?(val)?|our485",
    "val": r"val|valid|validate|validation|dev",
    "test": r"tests?|testing|eval|evaluation|hold_?out|held_?out",
}

FILLERS = r"sets?|data|datasets?|splits?|images?|imgs?|pairs?|crops|patches|bicubic|x\d|\d+"
"""Words that add nothing to a split's or a role's name, as in `testing_set` and `gt_images`."""

SCALE = r"(?<=\d)x\d|_x\d"
"""BasicSR's `0001x4.png` belongs to `0001.png`."""

CAMERA_PREFIXES = {"img", "image", "dsc", "dscf", "dji", "pxl", "photo", "frame", "scene", "pair"}
"""First words that name no scene."""
