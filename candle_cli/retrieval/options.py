"""The flags of `finetune` that steer its search. This module does not import torch."""

from candle_cli.runtime.settings import Settings, flag


class SearchOptions(Settings):
    top_k: int = flag(10, "Neighbours for each target.", metavar="K", ge=1)
    per_scene: int = flag(3, "How many of them one scene may supply.", ge=1)
    clip: str | None = flag(None, "By default, OpenAI's ViT-B/16.", metavar="NAME|FILE|none")
    clip_weight: float = flag(0.5, "CLIP's weight in the similarity.", metavar="W", ge=0, le=1)

    @property
    def uses_clip(self) -> bool:
        return (self.clip or "").lower() != "none"
