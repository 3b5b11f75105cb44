"""The `color` backbone at 512×512 without DINO, against this CPU's matrix-multiply rate."""

import importlib.util
import json
import os

from harness import best_time, median_time, parser, report, run_python

SIDE = 512
MATRIX_SIDE = 3072


def build(form):
    import torch

    from candle_cli.models.priors import Priors
    from candle_cli.models.restormer.reference import in_reference_form
    from candle_cli.models.restormer.strips import convert_to_strips
    from candle_cli.training.recipe_io import load_recipe

    config, image = load_recipe("color").model.network, torch.rand(1, 3, SIDE, SIDE)
    if form == "restormer":
        from spandrel_extra_arches.architectures.Restormer import Restormer

        restormer = Restormer(dim=config.widths[0], num_blocks=config.blocks, heads=config.heads)
        return lambda: restormer(image)
    network = config.build(1024)
    priors = Priors(torch.randn(4, 1, 1024, SIDE // 16, SIDE // 16).unbind())
    if form == "textbook":
        network = in_reference_form(network)
    else:
        convert_to_strips(network.to(memory_format=torch.channels_last))
        image = image.contiguous(memory_format=torch.channels_last)
    return lambda: network(image, priors)


def time_form(form, repeats):
    """In a process of its own, so that its peak memory is its own."""
    if form == "candle":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the candle command does.
    import torch

    forward = build(form)
    with torch.inference_mode():
        print(json.dumps(median_time(forward, repeats)))


def matmul_rate():
    import torch

    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE)
    return MATRIX_SIDE**3 / 1e9 / best_time(lambda: matrix @ matrix, 5)


def measure():
    from candle_cli.checkpoints.summary import summarise
    from candle_cli.training.recipe_io import load_recipe

    gmacs = summarise(load_recipe("color").model, size=(SIDE, SIDE))["gmacs"]
    forms, rate = {"candle": 5, "textbook": 1}, matmul_rate()
    if importlib.util.find_spec("spandrel_extra_arches"):
        forms["restormer"] = 1
    figures = {}
    for form, repeats in forms.items():
        cost = run_python(__file__, "--form", form, "--repeats", repeats)
        figures[form] = {"seconds": json.loads(cost.out), "gigabytes": cost.gigabytes}
    rate = max(rate, matmul_rate())
    return {
        "gmacs": gmacs,
        "matmul_gmacs_per_second": rate,
        "share_of_matmul_rate": gmacs / figures["candle"]["seconds"] / rate,
        "textbook_share": gmacs / figures["textbook"]["seconds"] / rate,
        **figures,
    }


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--form", choices=["candle", "textbook", "restormer"])
    arguments.add_argument("--repeats", type=int, default=3)
    chosen = arguments.parse_args()
    if chosen.form:
        time_form(chosen.form, chosen.repeats)
    else:
        report(measure(), chosen.json)
