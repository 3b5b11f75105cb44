"""The exponential moving average (EMA) of a model's weights and buffers."""

import torch

from candle_cli.models.model import Model


class Ema:
    """`twin` is a second model that was built like `model`. Not every module can be deep-copied.

    The twin stays in training mode between validations, as the model does. Some layers, such as
    LoRA's, hold other weights in eval mode.
    """

    def __init__(self, model: Model, twin: Model) -> None:
        self._model, self.module = model, twin
        twin.load_state_dict(model.state_dict())
        twin.requires_grad_(False)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        averages, values = [], []
        tables = (self.module.state_dict(), self._model.state_dict())
        for average, value in zip(*(table.values() for table in tables), strict=True):
            if average.is_floating_point():
                averages.append(average)
                values.append(value)
            else:
                average.copy_(value)
        torch._foreach_lerp_(averages, values, 1 - decay)
