"""The words that data sets use for roles and splits. To teach candle a new name, add it here.

Each entry is a regular expression for a lower-case name, with `_` between its words. The role
"truth" is the ground truth, and "other" is anything that is not paired, such as masks.
"""

CERTAIN_FOLDERS = {
    "input": r"inputs?|in|in_cr|in_sh|origin|lq|(train|test)_a",
    "truth": r"gts?|targets?|truth|ground_?truth|shadow_free|(train|test)_c",
    "other": r"masks?|(train|test)_b",
    "depth": r"depths?",
    "normal": r"normals?",
}
"""Folder names that always give a role."""

CERTAIN_ENDINGS = {"input": r"(sh_|cr_)?in|input", "truth": r"gt|target"}
"""Endings of a file name that always give a role, as in `0_in.png`."""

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
"""Words in a folder or file name that could also name a scene. They give a role only next to
another role, and a certain name overrides them.
"""

GT_BESIDE = {"normal": "low"}
"""In LOL-v2, `Normal` next to `Low` is the ground truth. Anywhere else it holds normal maps."""

DISTINCT_INPUTS = {"in_cr", "in_sh"}
"""CL3AN's two input folders. The same file name can occur in both."""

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
"""First words of a file name that are not a scene's name, as in `IMG_0042`."""
