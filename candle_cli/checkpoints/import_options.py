"""The flags of `candle import` that describe the network. This module does not import torch."""

from pathlib import Path
from typing import Literal, Self

from pydantic import field_validator, model_validator

from candle_cli.imaging.sizes import Size, parse_size
from candle_cli.runtime.settings import Settings, flag


class ImportOptions(Settings):
    network: str | None = flag(
        None,
        "The network's class, or ifblend, rln2, promptnorm, sfnet, hinet, mambair, "
        "authors-candle, dinolight or omnilight. Not needed for DenseSR, or for a network that "
        "spandrel knows.",
        metavar="FILE.py:CLASS|NAME",
    )
    root: Path | None = flag(None, "Your clone of the network's repository.", metavar="DIR")
    output_index: int | None = flag(
        None, "Which of several outputs is the image, from 0. -1 is the last."
    )
    size_multiple: int | None = flag(
        None, "Pad images to this multiple. By default, found by trial.", ge=1
    )
    working_size: Size | Literal["native"] | None = flag(
        None,
        "The size to downscale an image to. By default, the authors', or else native.",
        metavar="WxH|native",
    )
    key: str | None = flag(None, "Which network to take, if the file has several.", metavar="NAME")
    encoder: str | None = flag(
        None,
        "For a network that takes tokens. By default, its authors', or DINOv3-L.",
        metavar="NAME",
    )
    no_eval: bool = flag(
        False,
        "Test in training mode, without eval(), as pix2pix does. BatchNorm then uses each "
        "image's own statistics.",
    )

    @field_validator("working_size", mode="before")
    @classmethod
    def _parse_size(cls, size: object) -> object:
        return parse_size(size) if isinstance(size, str) and size != "native" else size

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        details = (
            self.root,
            self.encoder,
            self.size_multiple,
            self.output_index,
            self.no_eval or None,
        )
        if not self.network and any(each is not None for each in details):
            raise ValueError("the other flags describe a network; name it with --network")
        return self
