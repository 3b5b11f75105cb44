"""Files of pretrained networks that cannot be downloaded in a test, with random weights."""

from unittest import mock

import torch
from safetensors.torch import save_file

from candle_cli.encoders import pretrained

SMALL_DINOV3 = "vit_small_patch16_dinov3.lvd1689m"
SMALL_CLIP = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"


def write_encoder(name):
    """Into the cache, where offline users keep theirs."""
    save_file(pretrained.build_untrained(name).state_dict(), pretrained.offline_path(name))


def write_metric_networks(folder):
    """Their scores mean nothing, but depend on the images as real ones do."""
    from pytorch_fid import inception
    from torchvision.models import alexnet

    folder.mkdir()
    with (
        torch.device("meta"),
        mock.patch.object(inception, "load_state_dict_from_url"),
        mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        trunk, fid = alexnet().features, inception.fid_inception_v3()
    save_file(_initialised(trunk).state_dict(prefix="features."), folder / "alexnet.safetensors")
    save_file(_initialised(fid).state_dict(), folder / "inception.safetensors")


def _initialised(network):
    for layer in network.to_empty(device="cpu").modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # The default lets the signal die out.
    return network


def write_depth_model(folder):
    """A tiny Depth Anything, saved as the hub would serve it."""
    import transformers

    backbone = transformers.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=16,
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        head_hidden_size=8,
    )
    transformers.DepthAnythingForDepthEstimation(config).save_pretrained(folder)
    transformers.DPTImageProcessor(size={"height": 56, "width": 56}).save_pretrained(folder)


def write_third_party_network(path):
    """A NAFNet as BasicSR saves it, which only spandrel can open."""
    from spandrel.architectures.NAFNet import NAFNet

    network = NAFNet(img_channel=3, width=4, enc_blk_nums=[1], dec_blk_nums=[1])
    torch.save({"params": network.state_dict()}, path)
