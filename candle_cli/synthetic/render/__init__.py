"""Rendering table-top scenes with ray-traced shadows: `candle render`. Start at `renderer`."""
