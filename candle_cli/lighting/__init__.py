"""Synthetic coloured light, shared by training and `candle synth`."""
