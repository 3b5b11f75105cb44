"""A training step of the `color` backbone on one crop, without DINO: seconds, memory and casts.

It compares our blocks with the reference implementation. Casts, and the activations under CUDA's
autocast rules, are counted on the tests' simulated GPU.
"""

import json
import os
import sys
import weakref
from collections import Counter
from pathlib import Path

from harness import median_time, parser, report, run_python

ROOT = Path(__file__).resolve().parent.parent


def build(form, side, device):
    import torch

    from candle_cli.models.candle.network import CandleConfig
    from candle_cli.models.priors import Priors

    torch.manual_seed(0)
    network, image = CandleConfig(aligned=True).build(1024), torch.rand(1, 3, side, side)
    tokens = torch.randn(4, 1, 1024, side // 16, side // 16).to(device)
    if form == "reference":
        from candle_cli.models.restormer.reference import in_reference_form

        network = in_reference_form(network)
    else:
        network.to(memory_format=torch.channels_last)
        image = image.contiguous(memory_format=torch.channels_last)
    network, image = network.to(device), image.to(device)
    return network, lambda: (network(image, Priors(tokens.unbind())) - image).abs().mean()


def count(forward):
    """The GiB that a forward pass leaves allocated, and what it asks of the device."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    alive, calls = weakref.WeakSet(), Counter()

    def storages(tree):
        tensors = filter(torch.is_tensor, tree_leaves(tree))
        return {getattr(tensor, "on_host", tensor).untyped_storage() for tensor in tensors}

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
            if fresh := storages(result) - storages(args):
                alive.update(fresh)
                calls["operations"] += 1
                calls["casts"] += name == "_to_copy"
                if name in ("mm", "bmm") and result.numel() > 4096:
                    sides = (*args[0].shape[-2:], args[1].shape[-1])
                    calls["products_off_multiples_of_8"] += any(side % 8 for side in sides)
            return result

    with Counting():
        loss = forward()
    kept = sum(storage.nbytes() for storage in alive)
    del loss
    return {"kept_gibibytes": kept / 2**30, **calls}


def on_the_cpu(form, side, repeats):
    import torch

    network, forward = build(form, side, "cpu")
    optimiser = torch.optim.Adam(network.parameters(), 1e-6, fused=True)

    def step():
        optimiser.zero_grad()
        forward().backward()
        optimiser.step()

    kept = count(forward)["kept_gibibytes"]
    return {"seconds": median_time(step, repeats), "kept_gibibytes": kept}


def on_the_simulated_gpu(form, side, repeats):
    sys.path.insert(0, str(ROOT / "tests"))
    import pretend_cuda
    import torch

    pretend_cuda.install()
    forward = torch.autocast("cuda", torch.bfloat16)(build(form, side, "cuda")[1])
    return count(forward)


FORMS = ("candle", "reference")
PLACES = {"fp32 on the CPU": on_the_cpu, "bf16 on the simulated GPU": on_the_simulated_gpu}


def measure():
    """Each form has a process of its own, so that its peak memory is its own."""
    figures = {place: {} for place in PLACES}
    for place, found in figures.items():
        for form in FORMS:
            cost = run_python(__file__, *sys.argv[1:], "--form", form, "--place", place)
            found[form] = json.loads(cost.out)
            if "seconds" in found[form]:
                found[form]["peak_gigabytes"] = cost.gigabytes
    return figures


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--side", type=int, default=256)
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--form", choices=FORMS)
    arguments.add_argument("--place", choices=PLACES, default="fp32 on the CPU")
    chosen = arguments.parse_args()
    if chosen.form:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the candle command does.
        sys.path.insert(0, str(ROOT))
        print(json.dumps(PLACES[chosen.place](chosen.form, chosen.side, chosen.repeats)))
    else:
        report(measure(), chosen.json)
